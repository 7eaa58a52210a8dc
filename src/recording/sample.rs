//! Finds the trace in a sample of another event.

use perf_event_open_sys::bindings as abi;

use super::header::FileHeader;
use crate::stream::bytes::Fields;
use crate::units::{Cpu, Nanos, Thread};

pub struct AuxSample<'a> {
    pub thread: Thread,
    pub time: Nanos,
    pub cpu: Option<Cpu>,
    pub trace: &'a [u8],
}

/// `None` if the sample holds no trace. The trace comes last, so every other field has to be passed over.
pub fn aux_sample<'a>(header: &FileHeader, body: &'a [u8]) -> Option<AuxSample<'a>> {
    let first = header.attr(None)?.sample_type;
    let before_id = [abi::PERF_SAMPLE_IP, abi::PERF_SAMPLE_TID, abi::PERF_SAMPLE_TIME, abi::PERF_SAMPLE_ADDR];
    let id_at = if first.has(abi::PERF_SAMPLE_IDENTIFIER) {
        0
    } else {
        before_id.into_iter().filter(|&field| first.has(field)).count()
    };
    let id = Fields(body.get(8 * id_at..)?).u64();
    let attr = header.attr(id).filter(|attr| attr.sample_type.has(abi::PERF_SAMPLE_AUX))?;

    let mut fields = Fields(body);
    let has = |field| attr.sample_type.has(field);
    // Reads a field of one word: `Some(None)` if samples do not have it, and `None` if the bytes run out.
    let word = |fields: &mut Fields<'_>, field| if has(field) { fields.u64().map(Some) } else { Some(None) };
    let skip =
        |fields: &mut Fields<'_>, words: u64| fields.take(usize::try_from(words.checked_mul(8)?).ok()?).map(drop);
    // How many of some one-word fields the sample has.
    let words = |wanted: &[abi::perf_event_sample_format]| wanted.iter().filter(|&&field| has(field)).count() as u64;
    skip(&mut fields, words(&[abi::PERF_SAMPLE_IDENTIFIER, abi::PERF_SAMPLE_IP]))?;
    let thread = if has(abi::PERF_SAMPLE_TID) { fields.thread()? } else { Thread::UNKNOWN };
    let time = Nanos(word(&mut fields, abi::PERF_SAMPLE_TIME)?.unwrap_or(0));
    skip(&mut fields, words(&[abi::PERF_SAMPLE_ADDR, abi::PERF_SAMPLE_ID, abi::PERF_SAMPLE_STREAM_ID]))?;
    let cpu =
        word(&mut fields, abi::PERF_SAMPLE_CPU)?.map(|cpu| Cpu(cpu as u32)).or_else(|| header.cpus.get(&id?).copied());
    skip(&mut fields, words(&[abi::PERF_SAMPLE_PERIOD]))?;
    if has(abi::PERF_SAMPLE_READ) {
        let count = |bits: u32| u64::from((attr.read_format & u64::from(bits)).count_ones());
        let values = if count(abi::PERF_FORMAT_GROUP) != 0 { fields.u64()? } else { 1 };
        skip(&mut fields, count(abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_TOTAL_TIME_RUNNING))?;
        skip(&mut fields, values.checked_mul(1 + count(abi::PERF_FORMAT_ID | abi::PERF_FORMAT_LOST))?)?;
    }
    let chain = word(&mut fields, abi::PERF_SAMPLE_CALLCHAIN)?;
    skip(&mut fields, chain.unwrap_or(0))?;
    if has(abi::PERF_SAMPLE_RAW) {
        let size = fields.u32()?;
        fields.take(size as usize)?;
    }
    if let Some(branches) = word(&mut fields, abi::PERF_SAMPLE_BRANCH_STACK)? {
        let has = |bit: u32| u64::from(attr.branch_sample_type & u64::from(bit) != 0);
        skip(&mut fields, has(abi::PERF_SAMPLE_BRANCH_HW_INDEX))?;
        skip(&mut fields, branches.checked_mul(3 + has(abi::PERF_SAMPLE_BRANCH_COUNTERS))?)?;
    }
    let registers = |fields: &mut Fields<'_>, field, count: u32| match word(fields, field)? {
        None | Some(0) => Some(()),
        Some(_) => skip(fields, count.into()),
    };
    registers(&mut fields, abi::PERF_SAMPLE_REGS_USER, attr.user_registers)?;
    if let Some(size @ 1..) = word(&mut fields, abi::PERF_SAMPLE_STACK_USER)? {
        skip(&mut fields, size / 8 + 1)?;
    }
    let weight = abi::PERF_SAMPLE_WEIGHT | abi::PERF_SAMPLE_WEIGHT_STRUCT;
    skip(&mut fields, words(&[weight, abi::PERF_SAMPLE_DATA_SRC, abi::PERF_SAMPLE_TRANSACTION]))?;
    registers(&mut fields, abi::PERF_SAMPLE_REGS_INTR, attr.interrupt_registers)?;
    let pages = [abi::PERF_SAMPLE_DATA_PAGE_SIZE, abi::PERF_SAMPLE_CODE_PAGE_SIZE];
    skip(&mut fields, words(&[abi::PERF_SAMPLE_PHYS_ADDR, abi::PERF_SAMPLE_CGROUP]) + words(&pages))?;
    let size = usize::try_from(fields.u64()?).ok().filter(|&size| size != 0)?;
    Some(AuxSample { thread, time, cpu, trace: fields.take(size)? })
}
