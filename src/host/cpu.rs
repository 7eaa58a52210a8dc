//! The processor, as `/proc/cpuinfo` describes it.

use super::Host;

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

    /// As perf writes it.
    pub fn id(&self) -> String {
        format!("{},{},{},{}", self.vendor, self.family, self.model, self.stepping)
    }
}

impl Host {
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
