//! `serve` is awaited three times, and each of those takes two polls.

use std::future::poll_fn;
use std::hint::black_box;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

async fn serve() {
    let mut is_ready = false;
    poll_fn(|_| if std::mem::replace(&mut is_ready, true) { Poll::Ready(()) } else { Poll::Pending }).await;
}

fn main() {
    for _ in 0..3 {
        let mut task: Pin<Box<dyn Future<Output = ()>>> = black_box(Box::pin(serve()));
        while task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {}
    }
}
