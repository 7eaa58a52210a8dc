//! Tries what a capture would do, and has the outcome diagnosed.

use std::sync::Arc;

use anyhow::{Result, anyhow};

use super::{Request, Scope};
use crate::capture::probe::{self, Sample};
use crate::capture::{PerfEvents, raise_descriptor_limit};
use crate::code::{AddressSpace, Library};
use crate::flow::{Decoder, Piece, Sink};
use crate::host::{Demand, Diagnosis, Host, Proof, Refusal, Trial};
use crate::pt::clock::Stamp;
use crate::pt::scan::Engine;
use crate::stream::{Code, Gap, Map, Memory, VmxSpan};
use crate::units::{Nanos, Thread, Tid};

/// Whether `scope` can be traced now. A command stands for the caller's own code.
pub fn check(mut scope: Scope, kernel: bool) -> Result<Diagnosis> {
    scope.resolve()?;
    raise_descriptor_limit();
    let host = Host::this_machine();
    let mut request = Request { scope, ..Request::default() };
    let demand = Demand { kernel, ..request.demand() };
    if request.scope == Scope::Command {
        request.scope = Scope::Threads(vec![Tid(std::process::id())]);
    }
    // The events are closed before the probe opens its own, which they would shut out.
    let opened = PerfEvents::open(&request, None).map(|(setup, events)| (events.aux_size, setup.conversion.is_some()));
    let trial = match opened {
        Ok((aux_size, has_clock)) => {
            let sample = host.pmu().and_then(|pmu| probe::sample(&pmu).ok());
            Trial::Opened { aux_size, has_clock, proof: sample.map_or(Proof::NotTried, prove) }
        }
        Err(error) => Trial::Refused(error.downcast()?),
    };
    Ok(host.diagnose(&demand, trial))
}

fn prove(Sample { trace, address, code }: Sample) -> Proof {
    struct Counter(u64);

    impl Sink for Counter {
        fn retire(&mut self, instructions: u64, _: Stamp) {
            self.0 += instructions;
        }
    }

    let (bytes, length) = (trace.len(), code.len() as u64);
    let (mut library, mut space, mut counter) = (Library::default(), AddressSpace::default(), Counter(0));
    let code = Code::of_memory("probe".into(), Memory::of(code));
    let map = Map::of(&code, Thread::UNKNOWN, address, length);
    library.add(code);
    space.insert(space.resolve(&map, &library));
    Decoder::new(Engine::best()).decode(Piece::whole(trace, Arc::new(space)), &mut counter);
    if bytes == 0 { Proof::Blind } else { Proof::Decoded { executed: probe::INSTRUCTIONS, decoded: counter.0, bytes } }
}

pub(super) fn require_kernel_code() -> Result<()> {
    Host::this_machine().kernel_code_obstacle().map_or(Ok(()), |cause| Err(anyhow!("{cause}")))
}

/// Replaces the kernel's refusal, if `error` is one, by its root cause.
pub(super) fn explain(error: anyhow::Error, demand: &Demand) -> anyhow::Error {
    let Some(&refusal) = error.downcast_ref::<Refusal>() else { return error };
    let diagnosis = Host::this_machine().diagnose(demand, Trial::Refused(refusal));
    diagnosis.root_cause().map_or(error, |cause| anyhow!("cannot trace: {cause}"))
}

/// The gap that tracing would be in at this moment, if any. No events of ours may be open.
pub(super) fn blindness() -> Option<Gap> {
    let host = Host::this_machine();
    if !probe::is_blind(&host.pmu()?).ok()? {
        return None;
    }
    let users = if host.is_blind_under_vmx().0 { host.vmx_users() } else { Vec::new() };
    let vmx_spans: Vec<VmxSpan> = users.iter().map(|user| user.vmx_span(Nanos(0))).collect();
    Some(if vmx_spans.is_empty() { Gap::paused() } else { Gap::vmx(&vmx_spans.iter().collect::<Vec<_>>()) })
}
