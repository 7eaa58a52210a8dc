//! What the kernel's functions do, by their names in Linux 5.10 and later.

pub const SCHEDULE: &[u8] = b"__schedule";
/// It writes the switch record, just before the kernel leaves a thread.
pub const SWITCH_OUT: &[u8] = b"__perf_event_task_sched_out";
pub const SWITCH_TO: &[u8] = b"__switch_to";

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

/// Every system call passes these after `entry_SYSCALL_64`.
pub fn is_syscall_dispatcher(name: &str) -> bool {
    matches!(name, "entry_SYSCALL_64_safe_stack" | "entry_SYSCALL_64_after_hwframe" | "do_syscall_64" | "x64_sys_call")
}

pub fn is_page_fault_entry(name: &str) -> bool {
    name == "asm_exc_page_fault"
}

pub fn is_exception_entry(name: &str) -> bool {
    name.starts_with("asm_exc_")
}

pub fn is_interrupt_entry(name: &str) -> bool {
    name.starts_with("asm_sysvec_") || name.starts_with("asm_common_interrupt")
}

/// The stubs that push a device's vector, and jump to the common entry.
pub fn is_interrupt_stub(name: &str) -> bool {
    name.starts_with("irq_entries_start")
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
