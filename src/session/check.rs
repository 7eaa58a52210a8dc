//! Tries what a capture would do, and has the outcome diagnosed.

use anyhow::{Result, anyhow};

use crate::capture::probe::{self, Sample};
use crate::capture::{PerfEvents, Request, Scope, raise_descriptor_limit};
use crate::code::AddressSpace;
use crate::flow::{Decoder, Piece, Sink, try_generated_code};
use crate::gaps::VmxSpan;
use crate::host::{Demand, Diagnosis, Host, Proof, Refusal, Trial};
use crate::privilege::{self, Grant};
use crate::pt::clock::Stamp;
use crate::pt::scan::Engine;
use crate::stream::{Code, Gap, Memory};
use crate::units::{Nanos, Tid};

/// Whether `scope` can be traced now. A command stands for the caller's own code.
pub fn check(mut scope: Scope, kernel: bool) -> Result<Diagnosis> {
    scope.resolve()?;
    raise_descriptor_limit();
    let host = Host::this_machine();
    let mut request = Request { scope, ..Request::default() };
    let demand = Demand { kernel, ..request.demand() };
    // The diagnosis says whether the kernel's code can be read even without --kernel, so the broker must try.
    privilege::start_broker(Grant { kernel: true, ..request.grant() })?;
    privilege::give_up()?;
    if request.scope == Scope::Command {
        request.scope = Scope::Threads(vec![Tid(std::process::id())]);
    }
    // The events are closed before the probe opens its own, which they would shut out.
    let opened = PerfEvents::open(&request, None, &mut Vec::new())
        .map(|(setup, events)| (events.aux_size, setup.conversion.is_some()));
    let trial = match opened {
        Ok((aux_size, has_clock)) => {
            let sample = host.pmu().and_then(|pmu| probe::sample(&pmu).ok());
            Trial::Opened { aux_size, has_clock, proof: sample.map_or(Proof::NotTried, prove) }
        }
        Err(error) => Trial::Refused(error.downcast()?),
    };
    let mut diagnosis = host.diagnose(&demand, trial);
    if let Err(reason) = try_generated_code() {
        diagnosis.lacks_generated_code(&reason);
    }
    Ok(diagnosis)
}

fn prove(Sample { trace, address, code }: Sample) -> Proof {
    struct Counter(u64);

    impl Sink for Counter {
        fn retire(&mut self, instructions: u64, _: Stamp) {
            self.0 += instructions;
        }
    }

    let bytes = trace.len();
    let length = code.len() as u64;
    let (space, _) = AddressSpace::of(Code::of_memory("probe".into(), Memory::of(code)), address, length);
    let mut counter = Counter(0);
    Decoder::new(Engine::best()).decode(Piece::whole(trace, space), &mut counter);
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
