use anyhow::Result;

use super::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// The schema is JSON with or without this
    #[arg(long, hide = true)]
    json: bool,
}

pub fn run(_: Args) -> Result<()> {
    Output { json: true }.print(&crate::config::schema(), |_| String::new())
}
