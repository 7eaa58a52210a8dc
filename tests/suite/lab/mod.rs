//! Recording through the kernel's own PT driver, held to the lab's truth.

mod check;
mod exact;
mod gaps;
mod live;
mod running;
mod stacks;

/// Starts tests/programs/phases.c as `$target`, and waits until it spins.
const START_PHASES: &str = "mkfifo /tmp/ready; ./phases >/tmp/ready & target=$!; read line </tmp/ready";
