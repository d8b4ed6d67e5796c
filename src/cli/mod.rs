//! The command line: one file for each command.

mod check;
mod client;
mod completions;
mod control;
mod dashboard;
mod down;
mod history;
mod output;
mod prepare_deploy;
mod project;
mod run;
mod schema;
mod simulate;
mod spinner;
mod status;
mod watch;
mod what_if;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::config::Invalid;

const EXIT_INVALID_SETTINGS: u8 = 2;

/// An autoscaler for RabbitMQ workers: state an SLA, and it runs the fewest containers that keep it
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Scale the pools
    Run(run::Args),
    /// Show the backlog, rates and critical time of every queue; needs no Docker and no file
    Watch(watch::Args),
    /// Check the settings, then the broker, the permissions and the images
    Check(check::Args),
    /// Show what a running queuepace sees, and why it does what it does
    Status(status::Args),
    /// Show what it did, and why
    History(history::Args),
    /// Print a link to the dashboard that lets it read and change; the link holds the token
    Dashboard(dashboard::Args),
    /// Have it start and stop no worker of a pool
    Pause(control::PauseArgs),
    /// End a pause or an override
    Resume(control::ResumeArgs),
    /// Set a pool's count for a while
    Scale(control::ScaleArgs),
    /// Keep the workers of Compose services consuming through the next `docker compose up -d`
    PrepareDeploy(prepare_deploy::Args),
    /// Drain the workers that queuepace started, and leave each service at the count it had
    Down(down::Args),
    /// Show the count that a pool's policy gives for supposed values; needs no broker
    WhatIf(what_if::Args),
    /// Replay traffic against an SLA or a pool, and see what it would cost; needs no broker
    Simulate(simulate::Args),
    /// Print the JSON Schema of the settings file, for editors
    Schema(schema::Args),
    /// Print the completions for a shell
    Completions(completions::Args),
}

/// Exits with 0 when done, 1 on a failure, and 2 on wrong usage or settings.
pub fn main() -> ExitCode {
    let Err(error) = execute(Command::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    if error.is::<Invalid>() { ExitCode::from(EXIT_INVALID_SETTINGS) } else { ExitCode::FAILURE }
}

#[tokio::main(flavor = "current_thread")]
async fn execute(command: Command) -> Result<()> {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is small and static")]
    rustls::crypto::ring::default_provider().install_default().expect("this is the first provider");
    match command {
        Command::Run(args) => run::run(args).await,
        Command::Watch(args) => watch::run(args).await,
        Command::Check(args) => check::run(args).await,
        Command::Status(args) => status::run(args).await,
        Command::History(args) => history::run(args).await,
        Command::Dashboard(args) => dashboard::run(args),
        Command::Pause(args) => control::pause(args).await,
        Command::Resume(args) => control::resume(args).await,
        Command::Scale(args) => control::scale(args).await,
        Command::Completions(args) => completions::run(args, Command::command()),
        Command::PrepareDeploy(args) => prepare_deploy::run(args).await,
        Command::Down(args) => down::run(args).await,
        Command::WhatIf(args) => what_if::run(args),
        Command::Simulate(args) => simulate::run(args).await,
        Command::Schema(args) => schema::run(args),
    }
}
