//! The functions that need rules of their own, known by their names.

use super::kernel_names;
use super::spelling::STUB_SUFFIX;

/// What is special about a function, for following the flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Ordinary,
    /// A retpoline or a return thunk, which stands in for one indirect branch or return.
    Thunk,
    /// A thread calls it once, as it starts.
    Startup,
    /// An entry of a PLT.
    Stub,
    /// The part of a PLT that leads to the dynamic linker.
    Binder,
    /// `__schedule`, in which a thread waits.
    Schedule,
    /// `__perf_event_task_sched_out`, in which the kernel records that it is about to leave a thread.
    SwitchOut,
    /// `__switch_to`, in which the kernel leaves one thread for another.
    Switch,
    /// It lands an exception, which never leaves its stack.
    Unwinder,
    /// It leaves one coroutine for another.
    Swap,
    /// It leaves a coroutine, and runs a function on top of another's stack.
    SwapOnTop,
    /// A new coroutine starts in the middle of it.
    Trampoline,
    /// `__morestack` of `-fsplit-stack`, which runs the rest of its caller by calling into the middle of it.
    SplitStack,
    Go(Go),
    /// A builtin of V8 that returns into another tier of the function that is running.
    OnStackReplacement,
    /// A part of V8's interpreter, which runs one bytecode.
    BytecodeHandler,
}

/// What a function does in Go's runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Go {
    /// It leaves a goroutine's stack for the scheduler's, and as a rule gives the goroutine up.
    Mcall,
    /// It leaves a goroutine's stack for the scheduler's, to grow it or to preempt it.
    Morestack,
    /// It gives up a goroutine that has been preempted.
    Preempt,
    /// It jumps into a goroutine.
    Gogo,
    /// Its `gogo` goes back to the goroutine that has just been left.
    Continue,
    /// Its `mcall` recovers from a panic.
    Panic,
    /// It ends a goroutine.
    Exit,
    /// A signal handler makes the interrupted code call it.
    Injected,
}

impl Role {
    pub(super) fn of_symbol(name: &[u8]) -> Role {
        if let Some(name) = name.strip_prefix(b"runtime.") {
            return Go::of_symbol(name.strip_suffix(b".abi0").unwrap_or(name)).map_or(Role::Ordinary, Role::Go);
        }
        match name {
            b"main" | b"__libc_start_call_main" | b"__libc_start_main" | b"start_thread" => Role::Startup,
            kernel_names::SCHEDULE => Role::Schedule,
            kernel_names::SWITCH_OUT => Role::SwitchOut,
            kernel_names::SWITCH_TO => Role::Switch,
            b"swapcontext" | b"jump_fcontext" => Role::Swap,
            b"ontop_fcontext" => Role::SwapOnTop,
            b"__morestack" => Role::SplitStack,
            b"make_fcontext" => Role::Trampoline,
            _ if name.starts_with(b"_Unwind_") => Role::Unwinder,
            b"Builtin:InterpreterOnStackReplacement"
            | b"Builtin:InterpreterOnStackReplacement_ToBaseline"
            | b"Builtin:BaselineOnStackReplacement" => Role::OnStackReplacement,
            _ if name.starts_with(b"BytecodeHandler:") => Role::BytecodeHandler,
            _ if kernel_names::is_thunk(name) => Role::Thunk,
            _ if name.ends_with(STUB_SUFFIX.as_bytes()) => Role::Stub,
            _ => Role::Ordinary,
        }
    }

    /// Whether the function is part of a switch of threads or goroutines. That matters only at its entry. The fast
    /// path leaves it to the walker.
    pub fn is_scheduling(self) -> bool {
        matches!(self, Role::SwitchOut | Role::Switch | Role::Go(Go::Mcall | Go::Preempt))
    }

    /// Whether every way out of the function may lead to another stack.
    pub fn switches_stacks(self) -> bool {
        matches!(self, Role::Swap | Role::SwapOnTop | Role::Go(Go::Gogo))
    }
}

impl Go {
    /// `name` is without its package.
    fn of_symbol(name: &[u8]) -> Option<Go> {
        Some(match name {
            b"mcall" => Go::Mcall,
            b"morestack" => Go::Morestack,
            b"goschedImpl" | b"preemptPark" => Go::Preempt,
            b"gogo" => Go::Gogo,
            b"newstack" | b"recovery" => Go::Continue,
            b"gopanic" => Go::Panic,
            b"goexit" | b"goexit1" => Go::Exit,
            b"asyncPreempt" | b"sigpanic" | b"sigpanic0" => Go::Injected,
            _ => return None,
        })
    }
}
