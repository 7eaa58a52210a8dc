//! Holds the source to the table of modules in docs/architecture.md.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::ROOT;

/// Every module may use these.
const OPEN: [&str; 2] = ["units", "x86"];

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

#[test]
fn imports_run_one_way() {
    let document = fs::read_to_string(format!("{ROOT}/docs/architecture.md")).unwrap();
    let rows: Vec<(&str, &str)> = document
        .lines()
        .filter_map(|line| Some((line.strip_prefix("| `")?.split_once("/` |")?.0, line.rsplit('|').nth(1)?.trim())))
        .collect();
    let mut allowed = BTreeMap::new();
    for (index, &(module, uses)) in rows.iter().enumerate() {
        let below = rows[index + 1..].iter().map(|&(module, _)| module);
        let uses: BTreeSet<&str> =
            below.filter(|module| uses == "all below" || uses.split(", ").any(|used| used == *module)).collect();
        allowed.insert(module, uses);
    }

    let src = Path::new(ROOT).join("src");
    let is_test = |path: &Path| path.ends_with("tests.rs") || path.starts_with(src.join("scenarios"));
    for path in sources(&src).into_iter().filter(|path| path.parent() != Some(&src) && !is_test(path)) {
        let module = path.strip_prefix(&src).unwrap().iter().next().unwrap().to_str().unwrap();
        let text = fs::read_to_string(&path).unwrap();
        for rest in text.split("#[cfg(test)]\nmod tests {").next().unwrap().split("crate::").skip(1) {
            let used = rest.split(|character: char| !character.is_alphanumeric()).next().unwrap();
            let is_allowed = used == module || OPEN.contains(&used) || allowed[module].contains(used);
            assert!(is_allowed, "{} may not use crate::{used}", path.display());
        }
    }
}
