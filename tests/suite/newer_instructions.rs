//! APX and AVX10.2, against the LLVM that comes with rustc.

use crate::support::{ROOT, Scratch};

#[test]
fn the_flow_is_followed_through_instructions_that_the_disassembler_lacks() {
    let Some(scratch) = Scratch::with(&["rustc", "ld", "nm"]) else { return };
    let plain = std::fs::read_to_string(format!("{ROOT}/tests/programs/newer.s")).unwrap();
    // Each of these goes on to the next instruction, by a TIP.
    let branches = ["jmp r16", "call qword ptr [r17 + 8]", "jmpabs 0x401000", "syscall"];
    let instructions: Vec<&str> = plain.lines().filter(|line| !line.starts_with('#')).chain(branches).collect();
    let labelled =
        instructions.iter().enumerate().map(|(index, text)| format!(".globl at{index}\nat{index}: {text}\n"));
    let source = format!("#![no_std] core::arch::global_asm!({:?}, options(raw));", labelled.collect::<String>());
    std::fs::write(scratch.path("newer.rs"), source).unwrap();
    let script = "rustc --edition=2024 --crate-type=lib --emit=obj newer.rs; ld -e at0 -o newer newer.o
        nm -n newer | sed -n 's/^0*\\(.*\\) T at.*/\\1/p'";
    let labels = scratch.sh(script).succeeded().stdout;
    let addresses: Vec<u64> = labels.lines().map(|line| u64::from_str_radix(line, 16).unwrap()).collect();
    assert_eq!(addresses.len(), instructions.len());

    let packet = |header: u8, address: &u64| [&[header], &address.to_le_bytes()[..6]].concat();
    let mut trace = [[0x02, 0x82].repeat(8), vec![0x02, 0x23], packet(0x71, &addresses[0])].concat();
    trace.extend(addresses[addresses.len() - 3..].iter().flat_map(|address| packet(0x6d, address)));
    trace.push(0x01);
    std::fs::write(scratch.path("trace"), trace).unwrap();
    let listing = scratch.sh("ptscope script --show addresses --raw trace --elf newer").succeeded().stdout;
    let parse = |line: &str| u64::from_str_radix(line.trim().trim_start_matches("0x"), 16).ok();
    assert_eq!(listing.lines().map(|line| parse(line).expect(line)).collect::<Vec<_>>(), addresses);
    let listing = scratch.sh("ptscope script --show insns --raw trace --elf newer").succeeded().stdout;
    assert_eq!(listing.lines().count(), addresses.len(), "{listing}");
}
