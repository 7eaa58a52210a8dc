//! Names from the traced side, made safe to print.

/// Text from the traced side, made safe to print: control characters and stray bytes are escaped.
pub fn printable(text: &[u8]) -> String {
    let mut safe = String::with_capacity(text.len());
    for chunk in text.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character.is_control() {
                true => safe.extend(character.escape_default()),
                false => safe.push(character),
            }
        }
        safe.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    safe
}

/// See [`printable`].
pub fn printable_path(path: &std::path::Path) -> String {
    printable(path.as_os_str().as_encoded_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn printable_text_cannot_drive_a_terminal() {
        assert_eq!(printable("naïve name".as_bytes()), "naïve name");
        assert_eq!(printable(b"a\x1b[2J\n\xff\xc2\x9b"), r"a\u{1b}[2J\n\xff\u{9b}");
    }
}
