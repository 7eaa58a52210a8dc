//! A flame graph, as one SVG file with its own zoom and search.

use std::hash::{Hash, Hasher};
use std::io::{self, Write};

use crate::analysis::{FlameBar, StackFrame, Weight, flame_graphs};
use crate::code::Space;
use crate::profile::{Profile, Report};
use crate::units::Nanos;
use crate::view::format::{count, duration, percent};

const WIDTH: f64 = 1200.0;
const ROW: usize = 16;
/// The width of one character of a label, in pixels.
const CHARACTER: f64 = 7.3;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(['\u{fffe}', '\u{ffff}'], "?")
}

/// The `width` of a bar, in words.
pub fn amount(width: u64, weight: Weight) -> String {
    match weight {
        Weight::Instructions => format!("{} instructions", count(width)),
        Weight::Cpu(_) => format!("{} on a CPU", duration(Nanos(width))),
        Weight::Elapsed(_) => format!("{} elapsed", duration(Nanos(width))),
    }
}

/// A hue for each space, and a shade for each name.
fn colour(frame: &StackFrame) -> String {
    let mut hasher = rustc_hash::FxHasher::default();
    frame.name.hash(&mut hasher);
    let shade = hasher.finish() % 20;
    match frame.function.as_ref().map(|function| function.space) {
        None => "hsl(0,0%,82%)".into(),
        Some(Space::User) => format!("hsl({},85%,68%)", 15 + 2 * shade),
        Some(Space::Kernel) => format!("hsl({},60%,72%)", 195 + shade),
        Some(Space::GuestUser | Space::GuestKernel) => format!("hsl({},45%,66%)", 100 + 2 * shade),
    }
}

pub fn write(
    out: &mut impl Write,
    profile: &mut Profile,
    report: &Report,
    subtitle: &str,
    weight: Weight,
) -> io::Result<()> {
    let bars = flame_graphs(profile, report, &[weight]).remove(0);
    let total = bars[0].width;
    let bottom = ROW * (bars.iter().map(|bar| bar.depth).max().unwrap_or(0) + 4);
    let height = bottom + 2 * ROW;
    let title = escape(&profile.setup.target);
    let subtitle = escape(subtitle);
    writeln!(
        out,
        r#"<?xml version="1.0" encoding="UTF-8"?>
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="100%" font-family="monospace" font-size="12">
<style>.frame, .button {{ cursor: pointer }} .frame text {{ pointer-events: none }} .frame:hover rect {{ stroke: black }} .match rect {{ fill: #e040e0 }}</style>
<rect width="{WIDTH}" height="{height}" fill="white"/>
<text x="4" y="15" font-size="14">{title}</text>
<text x="4" y="32" fill="gray">{subtitle}</text>
<text id="reset" class="button" x="1120" y="15" text-anchor="end" visibility="hidden">Reset zoom</text>
<text id="search" class="button" x="1196" y="15" text-anchor="end">Search</text>
<text id="matched" x="1196" y="32" text-anchor="end"></text>
<text id="details" x="4" y="{}"></text>"#,
        height - 6
    )?;
    for FlameBar { frame, depth, start, width } in &bars {
        let [x, pixels] = [start, width].map(|&weight| WIDTH * weight as f64 / total.max(1) as f64);
        let y = bottom - ROW * (depth + 1) + ROW / 2;
        let label: String = frame.name.chars().take((pixels / CHARACTER - 0.5) as usize).collect();
        writeln!(
            out,
            r#"<g class="frame" data-start="{start}" data-width="{width}" data-depth="{depth}"><title>{} ({}, {})</title><rect x="{x:.2}" y="{y}" width="{pixels:.2}" height="15" fill="{}"/><text x="{:.2}" y="{}">{}</text></g>"#,
            escape(&frame.name),
            amount(*width, weight),
            percent(*width, total),
            colour(frame),
            x + 3.0,
            y + 12,
            escape(&label),
        )?;
    }
    writeln!(
        out,
        "<script><![CDATA[\nconst WIDTH = {WIDTH}, CHARACTER = {CHARACTER};\n{}]]></script>\n</svg>",
        include_str!("flame.js")
    )
}
