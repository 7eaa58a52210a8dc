//! The address space of each process and of the kernel, as side-band records change it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::code::{AddressSpace, Library, SpaceId};
use crate::stream::{Map, Whose};
use crate::units::{Pid, Thread, Tid};

/// An address space for as long as mappings are only added to it. Trace from earlier in that time
/// sees the later ones too, since its timestamps can make code seem to run before it was mapped.
pub type Epoch = Rc<RefCell<Arc<AddressSpace>>>;

/// All the code that a thread can run.
#[derive(Debug)]
pub struct Epochs {
    pub user: Epoch,
    pub kernel: Epoch,
    pub guest_kernel: Option<Epoch>,
}

#[derive(Debug)]
struct Process {
    epoch: Epoch,
    /// Whether a JIT compiler says what is in its anonymous memory.
    has_jitdump: bool,
    threads: FxHashSet<Tid>,
}

#[derive(Debug, Default)]
pub struct Processes {
    processes: FxHashMap<Pid, Process>,
    kernels: FxHashMap<Whose, Epoch>,
    last_space: u32,
}

impl Processes {
    fn new_epoch(&mut self, from: Option<&Epoch>) -> Epoch {
        self.last_space = self.last_space % SpaceId::MAX + 1;
        let mut space = from.map_or_else(AddressSpace::default, |epoch| AddressSpace::clone(&epoch.borrow()));
        space.id = SpaceId(self.last_space);
        Rc::new(RefCell::new(Arc::new(space)))
    }

    /// The current epoch of `thread`'s process, which from now on counts it among its threads.
    pub fn epoch(&mut self, thread: Thread) -> Epoch {
        if !self.processes.contains_key(&thread.pid) {
            self.exec(thread);
        }
        let process = self.processes.get_mut(&thread.pid).expect("it has just been added");
        process.threads.insert(thread.tid);
        Rc::clone(&process.epoch)
    }

    pub fn kernel(&mut self, whose: Whose) -> Epoch {
        if !self.kernels.contains_key(&whose) {
            let epoch = self.new_epoch(None);
            self.kernels.insert(whose, epoch);
        }
        Rc::clone(&self.kernels[&whose])
    }

    pub fn epochs(&mut self, thread: Thread) -> Epochs {
        let guest_kernel =
            [Some(thread.pid), None].into_iter().find_map(|pid| self.kernels.get(&Whose::Guest(pid))).cloned();
        Epochs { user: self.epoch(thread), kernel: self.kernel(Whose::Host), guest_kernel }
    }

    /// `child` starts with a copy of `parent`'s mappings, unless they share a process.
    pub fn fork(&mut self, parent: Thread, child: Thread) {
        if parent.pid != child.pid {
            let inherited = self.processes.get(&parent.pid).map(|parent| Rc::clone(&parent.epoch));
            let epoch = self.new_epoch(inherited.as_ref());
            self.processes.insert(child.pid, Process { epoch, has_jitdump: false, threads: FxHashSet::default() });
        }
        self.epoch(child);
    }

    pub fn exec(&mut self, thread: Thread) {
        let epoch = self.new_epoch(None);
        self.processes
            .insert(thread.pid, Process { epoch, has_jitdump: false, threads: FxHashSet::from_iter([thread.tid]) });
    }

    pub fn exit(&mut self, thread: Thread) {
        if let Some(process) = self.processes.get_mut(&thread.pid)
            && process.threads.remove(&thread.tid)
            && process.threads.is_empty()
        {
            self.processes.remove(&thread.pid);
        }
    }

    /// Adds `map` to `current`, or to a new epoch if it replaces other code, and returns that.
    fn insert(&mut self, current: &Epoch, map: &Map, library: &mut Library) -> Option<Epoch> {
        let mapping = current.borrow().resolve(map.clone(), crate::units::Nanos(0), library);
        let renewed = current.borrow().is_changed_by(&mapping).then(|| self.new_epoch(Some(current)));
        Arc::make_mut(&mut renewed.as_ref().unwrap_or(current).borrow_mut()).insert(mapping);
        renewed
    }

    /// True if a new epoch begins.
    pub fn map_kernel(&mut self, whose: Whose, map: &Map, library: &mut Library) -> bool {
        let current = self.kernel(whose);
        self.insert(&current, map, library).map(|renewed| self.kernels.insert(whose, renewed)).is_some()
    }

    /// True if a new epoch begins.
    pub fn map(&mut self, map: &Map, library: &mut Library) -> bool {
        let current = self.epoch(map.thread);
        let renewed = if map.is_jitdump() {
            let renewed = self.new_epoch(Some(&current));
            Arc::make_mut(&mut renewed.borrow_mut()).remove_anonymous();
            Some(renewed)
        } else if self.processes[&map.thread.pid].has_jitdump && map.path.as_os_str() == Map::ANONYMOUS {
            // A compiler that flips the protection of its pages has them announced again and again.
            None
        } else {
            self.insert(&current, map, library)
        };
        let Some((process, renewed)) = self.processes.get_mut(&map.thread.pid).zip(renewed) else { return false };
        (process.epoch, process.has_jitdump) = (renewed, process.has_jitdump || map.is_jitdump());
        true
    }

    /// Whether `map` lets a program change code of its own file, or shows that it may have done so.
    pub fn is_rewritable(&mut self, map: &Map) -> bool {
        // A library may simply have been loaded again.
        let is_library = memchr::memmem::find(map.path.as_os_str().as_encoded_bytes(), b".so").is_some();
        let is_again = self.epoch(map.thread).borrow().mapping(map.start).is_some_and(|old| *old.path == map.path);
        map.is_file()
            && !map.is_jitdump()
            && (map.protection & libc::PROT_WRITE as u32 != 0 || (!is_library && is_again))
    }
}
