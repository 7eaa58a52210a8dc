//! Watches virtual machines come and go, on a processor that cannot trace while there is one.
//!
//! KVM announces each in a uevent. A thread of its own waits for those, so that even a process that
//! lives for a moment can be named. Other hypervisors announce nothing, and are found by scanning /proc.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, unbounded};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, socket};

use super::sys::read_tsc;
use crate::gaps::VmxSpan;
use crate::host::{Host, Process, VmxUser};
use crate::privilege::sys::logged;
use crate::stage;
use crate::units::{Nanos, Pid, Tid, Tsc};

const WAKE_MILLISECONDS: u16 = 100;

/// A time, and all who hold VMX on from then. No time means since before tracing began.
type Change = (Option<Tsc>, Vec<VmxUser>);

#[derive(Debug)]
pub struct VmxWatch(Receiver<Change>);

impl VmxWatch {
    /// `None` on a processor that traces under VMX.
    pub fn start() -> Option<VmxWatch> {
        let host = Host::this_machine();
        let (is_blind, _evidence) = host.is_blind_under_vmx();
        if !is_blind {
            return None;
        }
        let (changes, queue) = unbounded();
        // Listening starts before the scan, so that nothing falls between the two.
        let uevents = listen().ok();
        let users = host.vmx_users();
        changes.send((None, users.clone())).ok()?;
        let watcher = Watcher { host, uevents, users, machines: Vec::new(), changes };
        stage::spawn("vmx", || watcher.run());
        Some(VmxWatch(queue))
    }

    /// Opens a span for each holder that has come, and closes that of each that has gone.
    pub fn update(&self, vmx_spans: &mut Vec<VmxSpan>, nanos: impl Fn(Tsc) -> Nanos) {
        for (time, users) in self.0.try_iter() {
            let time = time.map_or(Nanos(0), &nanos);
            let mut new: Vec<VmxSpan> = users.iter().map(|user| user.vmx_span(time)).collect();
            for vmx_span in vmx_spans.iter_mut().filter(|vmx_span| vmx_span.is_open()) {
                match new.iter().position(|other| other.description == vmx_span.description) {
                    Some(index) => {
                        new.remove(index);
                    }
                    None => vmx_span.time.end = time,
                }
            }
            vmx_spans.extend(new);
        }
    }
}

fn listen() -> nix::Result<OwnedFd> {
    const KERNEL_EVENTS: u32 = 1;
    let fd =
        socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkKObjectUEvent);
    let bound = fd.and_then(|fd| bind(fd.as_raw_fd(), &NetlinkAddr::new(0, KERNEL_EVENTS)).map(|()| fd));
    logged(format_args!("netlink socket for uevents"), bound)
}

struct Watcher {
    host: Host,
    uevents: Option<OwnedFd>,
    /// What the last scan of /proc found.
    users: Vec<VmxUser>,
    /// The virtual machines that uevents announced, with the thread that made each.
    machines: Vec<(Tid, VmxUser)>,
    changes: Sender<Change>,
}

impl Watcher {
    /// Ends when the `VmxWatch` has been dropped.
    fn run(mut self) {
        let mut next_look = Instant::now();
        loop {
            // Without the socket, this only sleeps.
            let mut fd = self.uevents.as_ref().map(|fd| PollFd::new(fd.as_fd(), PollFlags::POLLIN));
            let has_event = poll(fd.as_mut_slice(), WAKE_MILLISECONDS).is_ok_and(|ready| ready > 0);
            let time = read_tsc();
            let started = Instant::now();
            if has_event {
                self.read_uevent();
            } else if started >= next_look {
                self.users = self.host.vmx_users();
                // A scan reads every process's descriptors, so it gets at most a fiftieth of the time.
                next_look = started + (50 * started.elapsed()).max(Duration::from_millis(200));
            }
            let mut users: Vec<VmxUser> = self.machines.iter().map(|(_, user)| user.clone()).collect();
            let is_announced = |user: &VmxUser| match user {
                VmxUser::Machine { process, .. } => {
                    self.machines.iter().any(|(_, other)| other.pid() == Some(process.pid))
                }
                VmxUser::Hidden { hypervisor, .. } => *hypervisor == "KVM" && !self.machines.is_empty(),
                VmxUser::Module(_) => false,
            };
            users.extend(self.users.iter().filter(|user| !is_announced(user)).cloned());
            users.dedup();
            if self.changes.send((Some(time), users)).is_err() {
                return;
            }
        }
    }

    /// `None` if the uevent is not one of KVM's.
    fn read_uevent(&mut self) -> Option<()> {
        let mut buffer = [0; 4096];
        let length = recv(self.uevents.as_ref()?.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT).ok()?;
        let text = str::from_utf8(&buffer[..length]).ok()?;
        let field = |name: &str| text.split('\0').find_map(|field| field.strip_prefix(name));
        field("DEVNAME=").filter(|&name| name == "kvm")?;
        let creator = Tid(field("PID=")?.parse().ok()?);
        if field("EVENT=")? == "create" {
            let gone = || Process { pid: Pid(creator.0), name: "a process that has ended".into() };
            self.machines.push((creator, VmxUser::kvm(self.host.process_of(creator).unwrap_or_else(gone))));
            return Some(());
        }
        let ended =
            self.machines.iter().position(|&(tid, _)| tid == creator).map(|index| self.machines.remove(index).1);
        let pid = ended.and_then(|user| user.pid()).unwrap_or(Pid(creator.0));
        let is_last = field("COUNT=") == Some("0");
        self.users.retain(|user| match user {
            VmxUser::Machine { hypervisor, .. } | VmxUser::Hidden { hypervisor, .. } if is_last => *hypervisor != "KVM",
            user => user.pid() != Some(pid),
        });
        if is_last {
            self.machines.clear();
        }
        Some(())
    }
}
