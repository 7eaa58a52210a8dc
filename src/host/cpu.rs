//! The processor, as `/proc/cpuinfo` describes it.

use super::Host;
use crate::units::Cpu;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Processor {
    pub vendor: String,
    pub name: String,
    pub family: u32,
    pub model: u32,
    pub stepping: u32,
    flags: Vec<String>,
}

impl Processor {
    pub fn is_intel(&self) -> bool {
        self.vendor == "GenuineIntel"
    }

    pub fn has(&self, flag: &str) -> bool {
        self.flags.iter().any(|other| other == flag)
    }

    /// Everything before Broadwell, and the Atoms and Xeon Phis that came after it without a trace unit.
    pub fn predates_pt(&self) -> bool {
        const LATER_MODELS: [u32; 11] = [0x3e, 0x3f, 0x45, 0x46, 0x4a, 0x4c, 0x4d, 0x57, 0x5a, 0x5d, 0x85];
        match self.family {
            6 => self.model < 0x3d || LATER_MODELS.contains(&self.model),
            family => family <= 15,
        }
    }

    /// As perf writes it.
    pub fn id(&self) -> String {
        format!("{},{},{},{}", self.vendor, self.family, self.model, self.stepping)
    }
}

impl Host {
    /// Each CPU that is online, with the APIC id that it started with.
    pub fn apic_ids(&self) -> Vec<(Cpu, u32)> {
        let of_cpu = |paragraph: &str| {
            let fields = || paragraph.lines().filter_map(|line| line.split_once(':'));
            let number = |name: &str| fields().find(|(key, _)| key.trim() == name)?.1.trim().parse().ok();
            Some((Cpu(number("processor")?), number("initial apicid")?))
        };
        self.read("proc/cpuinfo").unwrap_or_default().split("\n\n").filter_map(of_cpu).collect()
    }

    /// The first processor; the others have the same trace unit.
    pub fn processor(&self) -> Option<Processor> {
        let text = self.read("proc/cpuinfo")?;
        let field = |name: &str| {
            let mut fields = text.lines().take_while(|line| !line.is_empty()).filter_map(|line| line.split_once(':'));
            fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
        };
        let number = |name: &str| field(name).parse().unwrap_or(0);
        Some(Processor {
            vendor: field("vendor_id").to_owned(),
            name: field("model name").to_owned(),
            family: number("cpu family"),
            model: number("model"),
            stepping: number("stepping"),
            flags: field("flags").split_whitespace().map(str::to_owned).collect(),
        })
    }
}
