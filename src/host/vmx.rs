//! Whether this processor can trace while VMX is on, and who keeps it on.

use std::fmt;

use super::{Host, Process};
use crate::gaps::VmxSpan;
use crate::privilege::{Device, read_vmx_misc};
use crate::stream::Holder;
use crate::units::{Nanos, Pid};

const KVM_MODULES: [&str; 2] = ["kvm_intel", "kvm_amd"];
/// Each other hypervisor's name, device and module.
const OTHERS: [(&str, Device, &str); 2] =
    [("VirtualBox", Device::VirtualBox, "vboxdrv"), ("VMware", Device::Vmware, "vmmon")];

/// Something that keeps VMX on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VmxUser {
    Machine {
        hypervisor: &'static str,
        process: Process,
    },
    /// The hypervisor's module is in use, by a process whose descriptors we may not read.
    Hidden {
        hypervisor: &'static str,
        module: &'static str,
    },
    /// KVM keeps VMX on for as long as this module is loaded.
    Module(&'static str),
}

impl VmxUser {
    pub fn kvm(process: Process) -> VmxUser {
        VmxUser::Machine { hypervisor: "KVM", process }
    }

    pub fn pid(&self) -> Option<Pid> {
        if let VmxUser::Machine { process, .. } = self { Some(process.pid) } else { None }
    }

    pub fn fix(&self) -> String {
        match self {
            VmxUser::Machine { process, .. } => format!("kill {}  # or shut that virtual machine down", process.pid),
            VmxUser::Hidden { .. } => {
                "sudo ptscope check  # names the process; then shut its virtual machine down".into()
            }
            VmxUser::Module(module) => format!(
                "sudo modprobe -r {module} kvm && sudo modprobe kvm enable_virt_at_load=0 && sudo modprobe {module}  \
                 # or boot with kvm.enable_virt_at_load=0"
            ),
        }
    }

    /// A span that begins at `start` and has not ended.
    pub fn vmx_span(&self, start: Nanos) -> VmxSpan {
        let (holder, remedy) = match self {
            VmxUser::Machine { process, .. } => (
                Some(Holder { pid: process.pid, comm: process.name.clone() }),
                "shut the virtual machines down while you trace, or trace on a processor later than Broadwell".into(),
            ),
            _ => (None, self.fix()),
        };
        VmxSpan { time: start..Nanos::NEVER, holder, description: self.to_string(), remedy }
    }
}

impl fmt::Display for VmxUser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            VmxUser::Machine { hypervisor, process } => write!(f, "{process} holds a {hypervisor} virtual machine"),
            VmxUser::Hidden { hypervisor, module } => {
                write!(f, "another user's process holds a {hypervisor} virtual machine ({module} is in use)")
            }
            VmxUser::Module(module) => write!(f, "{module} is loaded with kvm.enable_virt_at_load=Y"),
        }
    }
}

impl Host {
    /// Whether VMX stops the trace, and how that is known.
    pub fn is_blind_under_vmx(&self) -> (bool, String) {
        const TRACES_UNDER_VMX: u64 = 1 << 14;
        const BROADWELL: [u32; 4] = [0x3d, 0x47, 0x4f, 0x56];
        if let Ok(value) = read_vmx_misc(&self.path("dev/cpu/0/msr")) {
            let is_set = value & TRACES_UNDER_VMX != 0;
            return (!is_set, format!("bit 14 of MSR IA32_VMX_MISC is {}", u8::from(is_set)));
        }
        let processor = self.processor().unwrap_or_default();
        let is_broadwell = processor.family == 6 && BROADWELL.contains(&processor.model);
        let is = if is_broadwell { "is" } else { "is not" };
        (
            is_broadwell,
            format!(
                "model {:#x} {is} Broadwell; the MSR that would say needs root and the msr module",
                processor.model
            ),
        )
    }

    /// The KVM module, if being loaded is enough for it to keep VMX on.
    pub fn eager_kvm(&self) -> Option<VmxUser> {
        self.read("sys/module/kvm/parameters/enable_virt_at_load").filter(|value| value == "Y")?;
        KVM_MODULES.into_iter().find(|module| self.has(format!("sys/module/{module}"))).map(VmxUser::Module)
    }

    fn is_in_use(&self, module: &str) -> bool {
        // The reference count includes the modules that depend on this one.
        let modules = || self.path(format!("sys/module/{module}/holders")).read_dir().map_or(0, Iterator::count);
        self.number(format!("sys/module/{module}/refcnt")).is_some_and(|uses: usize| uses != 0 && uses > modules())
    }

    /// Whether any process may hold a KVM virtual machine. If KVM is built into the kernel, nothing says that none
    /// does.
    pub fn is_kvm_in_use(&self) -> bool {
        let is_built_in =
            |module| self.has(format!("sys/module/{module}")) && !self.has(format!("sys/module/{module}/refcnt"));
        KVM_MODULES.into_iter().any(|module| self.is_in_use(module) || is_built_in(module))
    }

    /// A machine without a virtual CPU runs nothing, and a virtual CPU runs on after its machine has been closed.
    pub fn holds_kvm_machine(&self, pid: Pid) -> bool {
        self.devices_of(pid).is_some_and(|bits| bits & Device::KvmVcpu.bit() != 0)
    }

    /// Virtual machines first, since they must go before a module can.
    pub fn vmx_users(&self) -> Vec<VmxUser> {
        let hypervisors = KVM_MODULES.map(|module| ("KVM", Device::KvmMachine, module)).into_iter().chain(OTHERS);
        let loaded: Vec<_> = hypervisors.filter(|(.., module)| self.has(format!("sys/module/{module}"))).collect();
        if loaded.is_empty() {
            return Vec::new();
        }
        let census = self.census();
        let mut users = Vec::new();
        for (hypervisor, device, module) in loaded {
            let before = users.len();
            let holders = census.holders_of(device);
            users.extend(holders.map(|process| VmxUser::Machine { hypervisor, process: process.clone() }));
            if users.len() == before && census.hidden != 0 && self.is_in_use(module) {
                users.push(VmxUser::Hidden { hypervisor, module });
            }
        }
        users.extend(self.eager_kvm());
        users
    }
}
