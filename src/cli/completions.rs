use anyhow::Result;

use super::output::print;

#[derive(clap::Args)]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn run(args: Args, mut command: clap::Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "queuepace", &mut script);
    print(String::from_utf8(script)?.trim_end())
}
