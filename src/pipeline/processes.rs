//! The address space of each process, as side-band records change it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::code::{AddressSpace, Library, SpaceId};
use crate::stream::Map;
use crate::units::{Pid, Thread, Tid};

/// An address space for as long as mappings are only added to it. Trace from earlier in that time
/// sees the later ones too, since its timestamps can make code seem to run before it was mapped.
pub type Epoch = Rc<RefCell<Arc<AddressSpace>>>;

#[derive(Debug)]
struct Process {
    epoch: Epoch,
    threads: FxHashSet<Tid>,
}

#[derive(Debug, Default)]
pub struct Processes {
    processes: FxHashMap<Pid, Process>,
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

    /// `child` starts with a copy of `parent`'s mappings, unless they share a process.
    pub fn fork(&mut self, parent: Thread, child: Thread) {
        if parent.pid != child.pid {
            let inherited = self.processes.get(&parent.pid).map(|parent| Rc::clone(&parent.epoch));
            let epoch = self.new_epoch(inherited.as_ref());
            self.processes.insert(child.pid, Process { epoch, threads: FxHashSet::default() });
        }
        self.epoch(child);
    }

    pub fn exec(&mut self, thread: Thread) {
        let epoch = self.new_epoch(None);
        self.processes.insert(thread.pid, Process { epoch, threads: FxHashSet::from_iter([thread.tid]) });
    }

    pub fn exit(&mut self, thread: Thread) {
        if let Some(process) = self.processes.get_mut(&thread.pid)
            && process.threads.remove(&thread.tid)
            && process.threads.is_empty()
        {
            self.processes.remove(&thread.pid);
        }
    }

    /// Returns the new epoch if `map` replaces other code.
    pub fn map(&mut self, map: &Map, library: &Library) -> Option<Epoch> {
        let current = self.epoch(map.thread);
        let mapping = current.borrow().resolve(map, library);
        let renewed = current.borrow().is_changed_by(&mapping).then(|| self.new_epoch(Some(&current)));
        Arc::make_mut(&mut renewed.as_ref().unwrap_or(&current).borrow_mut()).insert(mapping);
        self.processes.get_mut(&map.thread.pid)?.epoch = Rc::clone(renewed.as_ref()?);
        renewed
    }
}
