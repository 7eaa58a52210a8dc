//! What the kernel's functions do, by their names in Linux 5.10 and later.

pub const SCHEDULE: &[u8] = b"__schedule";
/// It writes the switch record, just before the kernel leaves a thread.
pub const SWITCH_OUT: &[u8] = b"__perf_event_task_sched_out";
pub const SWITCH_TO: &[u8] = b"__switch_to";
/// The symbol of the padding before a function is this and the function's name.
pub const PADDING: &str = "__pfx_";
/// The same for the part of that padding which checks the type of an indirect call.
pub const TYPE_CHECK: &str = "__cfi_";
/// The trampoline of a static call is this and the call's name.
pub const STATIC_CALL: &str = "__SCT__";
/// The thunks against indirect target selection are this and a register's name.
pub const ITS_THUNK: &str = "__x86_indirect_its_thunk_";

/// A retpoline or a return thunk. Compilers give those of user code the same names.
pub fn is_thunk(name: &[u8]) -> bool {
    [&b"__x86_indirect_"[..], b"__llvm_retpoline_"].iter().any(|start| name.starts_with(start))
        || [&b"_return_thunk"[..], b"_safe_ret"].iter().any(|end| name.ends_with(end))
}

/// A thread waits in these, whatever it waits for.
pub fn is_scheduler(name: &str) -> bool {
    matches!(
        name,
        "schedule"
            | "__schedule"
            | "schedule_timeout"
            | "schedule_hrtimeout_range"
            | "schedule_hrtimeout_range_clock"
            | "schedule_preempt_disabled"
            | "io_schedule"
            | "io_schedule_timeout"
            | "preempt_schedule"
            | "preempt_schedule_irq"
            | "preempt_schedule_common"
            | "__cond_resched"
    )
}

/// Every system call passes these after `entry_SYSCALL_64`, or after FRED's entry point.
pub fn is_syscall_dispatcher(name: &str) -> bool {
    matches!(
        name,
        "entry_SYSCALL_64_safe_stack"
            | "entry_SYSCALL_64_after_hwframe"
            | "fred_entry_from_user"
            | "fred_other"
            | "do_syscall_64"
            | "x64_sys_call"
    )
}

/// What has entered the kernel, other than a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vector {
    PageFault,
    OtherException,
    Interrupt,
}

/// What `name` is the entry point for. With FRED all events share theirs, so it is the handler that tells.
pub fn vector_of(name: &str) -> Option<Vector> {
    let handler = name.strip_prefix("asm_").or(name.strip_prefix("fred_")).unwrap_or(name);
    let is_interrupt = matches!(handler, "common_interrupt" | "spurious_interrupt" | "extint");
    match handler {
        "exc_page_fault" => Some(Vector::PageFault),
        _ if handler.starts_with("exc_") => Some(Vector::OtherException),
        _ if is_interrupt || handler.starts_with("sysvec_") || is_interrupt_stub(name) => Some(Vector::Interrupt),
        _ => None,
    }
}

/// With FRED, every event passes some of these before its own handler.
pub fn is_fred_entry(name: &str) -> bool {
    name.starts_with("asm_fred_entry")
        || name.trim_start_matches('_').starts_with("fred_entry_from_")
        || matches!(name, "fred_hwexc" | "fred_swexc")
}

/// The stubs that push a device's vector, and jump to the common entry. They share one symbol.
pub fn is_interrupt_stub(name: &str) -> bool {
    matches!(name, "irq_entries_start" | "spurious_entries_start")
}

/// KVM calls the handler for a VM exit's reason from one of these.
pub fn is_exit_dispatcher(name: &str) -> bool {
    matches!(name, "vmx_handle_exit" | "__vmx_handle_exit" | "svm_handle_exit" | "svm_invoke_exit_handler")
}

/// A dispatcher also calls helpers, its own and those of handlers that were inlined.
pub fn is_exit_handler(name: &str) -> bool {
    ["handle_", "kvm_emulate_", "vmx_handle_"].iter().any(|start| name.starts_with(start))
        || name.contains("_interception")
}

/// KVM handles a few exits before it dispatches them.
pub fn is_exit_fast_path(name: &str) -> bool {
    name.starts_with("handle_fastpath_")
}

/// Whether the tracepoint `sched_waking` fires in it.
pub fn wakes(name: &str) -> bool {
    name.split('.').next() == Some("try_to_wake_up")
}
