//! A panic that unwinds through a destructor and is caught.

use std::hint::black_box;

struct Guard;

impl Drop for Guard {
    #[inline(always)]
    fn drop(&mut self) {
        at_cleanup();
    }
}

#[inline(never)]
fn at_cleanup() {
    black_box(1);
}

#[inline(never)]
fn at_caught() {
    black_box(2);
}

#[inline(never)]
fn fail() {
    assert!(black_box(false));
}

#[inline(never)]
fn unwound() {
    let _guard = Guard;
    fail();
}

#[inline(never)]
fn catcher() {
    if std::panic::catch_unwind(unwound).is_err() {
        at_caught();
    }
    black_box(3);
}

fn main() {
    std::panic::set_hook(Box::new(|_| {}));
    catcher();
    black_box(4);
}
