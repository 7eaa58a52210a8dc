//! Hosts that the lab cannot be, as trees of files.

use std::fs;
use std::os::unix::fs::{FileExt, symlink};

use super::*;

const TRACED: Trial = opened(Proof::Decoded { executed: 9, decoded: 9, bytes: 99 });
const NO_DEVICE: Trial = Trial::Refused(Refusal::NoDevice);

const fn opened(proof: Proof) -> Trial {
    Trial::Opened { aux_size: 16 << 20, has_clock: true, proof }
}

fn refused(errno: Errno) -> Trial {
    Trial::Refused(Refusal::Open(errno))
}

struct Tree(tempfile::TempDir);

impl Tree {
    /// An ordinary user on a Skylake server that can trace.
    fn new() -> Tree {
        Tree(tempfile::tempdir().unwrap())
            .cpu("GenuineIntel", 0x55, "vmx intel_pt")
            .with("proc/version", "Linux version 6.12.0 (gcc 14)")
            .with("proc/self/status", "Uid:\t1000\nCapEff:\t0000000000000000\nSeccomp:\t0")
            .with("proc/sys/kernel/perf_event_paranoid", "2")
            .with("proc/kcore", "")
            .with("proc/kallsyms", "0000000000000000 A fixed_percpu_data\nffffffff81000000 T _text")
            .with("sys/devices/system/cpu/online", "0-63")
            .with("sys/bus/event_source/devices/software/type", "1")
            .with("sys/bus/event_source/devices/intel_pt/type", "8")
    }

    fn with(self, path: &str, text: &str) -> Tree {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        self
    }

    fn without(self, path: &str) -> Tree {
        let path = self.0.path().join(path);
        fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path)).unwrap();
        self
    }

    fn without_pt(self) -> Tree {
        self.without("sys/bus/event_source/devices/intel_pt")
    }

    fn cpu(self, vendor: &str, model: u32, flags: &str) -> Tree {
        self.with(
            "proc/cpuinfo",
            &format!("vendor_id\t: {vendor}\ncpu family\t: 6\nmodel\t\t: {model}\nflags\t\t: {flags}"),
        )
    }

    fn process(self, pid: u32, name: &str, open_file: &str) -> Tree {
        fs::create_dir_all(self.0.path().join(format!("proc/{pid}/fd"))).unwrap();
        symlink(open_file, self.0.path().join(format!("proc/{pid}/fd/3"))).unwrap();
        self.with(&format!("proc/{pid}/comm"), name)
            .with(&format!("proc/{pid}/status"), &format!("Tgid:\t{pid}\nUid:\t0"))
    }

    fn diagnose(&self, demand: &Demand, trial: Trial) -> Diagnosis {
        Host { root: self.0.path().into() }.diagnose(demand, trial)
    }

    #[track_caller]
    fn fails(&self, demand: &Demand, trial: Trial, id: &str, words: &[&str]) {
        let diagnosis = self.diagnose(demand, trial);
        let cause = diagnosis.root_cause().unwrap();
        assert!(cause.id == id && words.iter().all(|word| cause.to_string().contains(word)), "{}: {cause}", cause.id);
        assert!(!cause.evidence.is_empty() && !cause.fix.is_empty());
        assert_eq!(diagnosis.findings.iter().filter(|finding| finding.status == Status::Fail).count(), 1);
    }
}

#[test]
fn each_reason_for_having_no_trace_unit_is_told_apart() {
    let own = &Demand::default();
    let bare = || Tree::new().without_pt();
    bare().cpu("AuthenticAMD", 1, "hypervisor").fails(own, NO_DEVICE, "cpu", &["not Intel's", "--software"]);
    bare().cpu("GenuineIntel", 0x3f, "vmx").fails(own, NO_DEVICE, "cpu", &["older than"]);
    bare().cpu("GenuineIntel", 0x55, "hypervisor").fails(own, NO_DEVICE, "cpu", &["virtual machine"]);
    bare().cpu("GenuineIntel", 0x55, "vmx").fails(own, NO_DEVICE, "cpu", &["firmware"]);
    bare().fails(own, NO_DEVICE, "pmu", &["no driver"]);
    bare().without("proc/sys/kernel/perf_event_paranoid").fails(own, NO_DEVICE, "pmu", &["CONFIG_PERF_EVENTS"]);
    bare().without("sys").fails(own, NO_DEVICE, "pmu", &["/sys is hidden", "mount -t sysfs"]);
    bare().without("sys").with(".dockerenv", "").fails(own, NO_DEVICE, "pmu", &["container hides"]);
}

#[test]
fn each_reason_for_a_refusal_is_told_apart() {
    let own = &Demand::default();
    let all = &Demand { all_cpus: true, ..Demand::default() };
    let denied = refused(Errno::EACCES);
    let at = |maker, level| Tree::new().with("proc/version", maker).with("proc/sys/kernel/perf_event_paranoid", level);
    at("Ubuntu", "4").fails(own, denied, "permission", &["Ubuntu's", "paranoid=2"]);
    at("Ubuntu", "3").fails(all, denied, "permission", &["whole CPUs", "paranoid=0"]);
    let perfmon = "CapEff:\t0000004000000000";
    at("Debian", "3").with("proc/self/status", perfmon).fails(
        all,
        denied,
        "permission",
        &["Debian's", "but not CAP_SYS_ADMIN"],
    );
    let nested_root =
        at("", "1").with("proc/self/status", "CapEff:\t1ffffffffff").with("proc/self/uid_map", "0 1000 1");
    nested_root.fails(all, denied, "permission", &["neither CAP_PERFMON"]);
    at("", "2").with("sys/kernel/security/lsm", "selinux").fails(
        own,
        denied,
        "permission",
        &["security module", "selinux"],
    );
    let attach = &Demand { processes: vec![Pid(77)], ..Demand::default() };
    at("", "2").process(77, "sshd", "/dev/null").fails(
        attach,
        denied,
        "permission",
        &["sshd (pid 77) is another user's"],
    );

    let sandbox = || Tree::new().with("proc/self/status", "Seccomp:\t2");
    sandbox().fails(own, refused(Errno::ENOSYS), "permission", &["seccomp"]);
    sandbox().with("run/.containerenv", "").fails(own, refused(Errno::EPERM), "permission", &["seccomp", "--cap-add"]);
    Tree::new().fails(own, refused(Errno::EMFILE), "descriptors", &["128 descriptors", "--nofile=2048"]);
    let lbr_user = Tree::new().process(55, "perf", "anon_inode:[perf_event]");
    lbr_user.fails(own, refused(Errno::EBUSY), "busy", &["LBR", "perf (pid 55)", "kill -INT 55"]);
    Tree::new().with("proc/9/comm", "hidden").fails(
        own,
        refused(Errno::EBUSY),
        "busy",
        &["1 processes could not be read", "sudo"],
    );
}

#[test]
fn vmx_is_blamed_on_its_holder_and_only_where_it_blinds() {
    let own = &Demand::default();
    let blind = opened(Proof::Blind);
    let loaded = |module: &str| {
        Tree::new().cpu("GenuineIntel", 0x4f, "intel_pt").with(&format!("sys/module/{module}/refcnt"), "1")
    };
    loaded("vboxdrv").process(7, "VBoxHeadless", "/dev/vboxdrv").fails(
        own,
        blind,
        "vmx",
        &["(pid 7) holds a VirtualBox", "kill 7"],
    );
    loaded("vmmon").process(8, "vmware-vmx", "/dev/vmmon").fails(own, blind, "vmx", &["(pid 8) holds a VMware"]);
    loaded("kvm_intel").with("proc/9/comm", "hidden").fails(
        own,
        blind,
        "vmx",
        &["another user's process", "sudo ptscope check"],
    );
    loaded("kvm_intel").process(7, "idle", "/dev/kvm").fails(own, blind, "vmx", &["no holder"]);
    loaded("kvm_intel").with("sys/module/kvm/parameters/enable_virt_at_load", "Y").fails(
        own,
        blind,
        "vmx",
        &["modprobe -r kvm_intel"],
    );

    // The MSR outranks the list of models.
    let immune = loaded("kvm_intel").process(7, "qemu", "anon_inode:kvm-vm").with("dev/cpu/0/msr", "");
    let msr = fs::File::create(immune.0.path().join("dev/cpu/0/msr")).unwrap();
    msr.write_all_at(&(1_u64 << 14).to_le_bytes(), 0x485).unwrap();
    immune.fails(own, blind, "probe", &["reason unknown"]);
}

#[test]
fn the_kernels_code_matters_only_when_it_is_wanted() {
    let kernel = &Demand { kernel: true, ..Demand::default() };
    let locked = Tree::new().with("sys/kernel/security/lockdown", "none integrity [confidentiality]");
    locked.fails(kernel, TRACED, "kcore", &["locked down"]);
    assert!(locked.diagnose(&Demand::default(), TRACED).usable);
    assert!(
        Tree::new()
            .with("sys/kernel/security/lockdown", "none [integrity] confidentiality")
            .diagnose(kernel, TRACED)
            .usable
    );
    Tree::new().without("proc/kcore").fails(kernel, TRACED, "kcore", &["CONFIG_PROC_KCORE"]);
    Tree::new().with("proc/kallsyms", "0000000000000000 T _text").fails(kernel, TRACED, "kcore", &["kptr_restrict=1"]);
}

#[test]
fn a_clock_that_cannot_be_converted_is_a_warning() {
    let trial = Trial::Opened {
        aux_size: 16 << 20,
        has_clock: false,
        proof: Proof::Decoded { executed: 1, decoded: 1, bytes: 9 },
    };
    let diagnosis = Tree::new().diagnose(&Demand::default(), trial);
    assert_eq!(
        (diagnosis.usable, diagnosis.findings[0].id, diagnosis.findings[0].status),
        (true, "clock", Status::Warn)
    );
}
