use anyhow::Result;
use clap::CommandFactory;

use super::{Command, output::print};

#[derive(clap::Args)]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn run(args: Args) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Command::command(), "queuepace", &mut script);
    print(String::from_utf8(script)?.trim_end())
}
