//! `ptscope view`: serves one page, and answers its questions. The page only draws.

mod after_record;
mod call;
mod code;
mod first_pass;
mod function;
mod overview;
mod server;
mod source;
mod span;
mod status;
mod timeline;
mod viewer;

use std::io::Write;
use std::sync::Arc;

pub use after_record::WaitingViewer;
use anyhow::Result;
use clap::Args;
use server::Server;
use viewer::Viewer;

use super::input::{Input, Spaces};
use super::names::Naming;
use super::output::say;
use crate::stage;

/// Look at a recording in a browser: a timeline of every call, with its source and its instructions
#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  ptscope view
  ptscope view -i perf.data --only 'py::*'
  ssh -L 8411:127.0.0.1:8411 server ptscope view --no-open --port 8411")]
pub struct Arguments {
    /// The port of 127.0.0.1 to listen on [default: any that is free]
    #[arg(long, value_name = "PORT")]
    port: Option<u16>,

    /// Only print the page's URL, and start no browser
    #[arg(long)]
    no_open: bool,

    #[arg(long, hide = true)]
    after_record: bool,

    #[command(flatten)]
    naming: Naming,

    #[command(flatten)]
    spaces: Spaces,

    #[command(flatten)]
    input: Input,
}

pub fn run(Arguments { port, no_open, after_record, naming, spaces, input }: Arguments) -> Result<()> {
    if after_record && !after_record::wait_for_recorder() {
        return Ok(());
    }
    let input = Input { spaces: spaces.space, ..input };
    input.source.begin_serving(&input.decoding)?;
    if after_record {
        after_record::end_with_recorder();
    }
    let server = Server::bind(port.unwrap_or(0))?;
    let viewer = Arc::new(Viewer::new(input.open_flow()?, input, naming));

    writeln!(std::io::stdout(), "{}", server.url())?;
    say("serving the recording at that URL, and to whoever has it; press Ctrl-C to stop");
    if !no_open && let Err(error) = open::that_detached(server.url_for_one_visit()) {
        say(format_args!("cannot start a browser ({error}); open the URL yourself"));
    }
    // If the overview fails, the program ends with this thread, and no question is left waiting.
    let served = Arc::clone(&viewer);
    let serving = stage::spawn("serve", move || server.serve(served));
    viewer.make_overview();
    stage::outcome(serving.join())
}
