//! Tests of the `ptscope` program as its users run it. Those in `lab` run on an emulated trace unit.

mod commands;
mod compatibility;
mod damage;
mod destination;
mod generated_code;
mod lab;
mod modules;
mod names;
mod newer_instructions;
mod public;
mod scenarios;
mod screen;
mod software;
mod sources;
mod stalls;
mod support;
#[path = "../../src/testing.rs"]
mod testing;
mod warnings;
