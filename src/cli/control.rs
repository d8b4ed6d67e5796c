//! `pause`, `resume` and `scale`.

use anyhow::Result;
use itertools::Itertools;

use super::{
    client::DaemonFlags,
    output::{Output, plain},
};
use crate::api::{OverrideAction, OverrideRequest, OverrideResult};

#[derive(clap::Args)]
pub struct PauseArgs {
    /// [default: every pool]
    pool: Option<String>,
    /// Resume by itself after this long, such as 1h [default: never]
    #[arg(long = "for", value_name = "TIME")]
    length: Option<String>,
    #[command(flatten)]
    common: OverrideFlags,
}

#[derive(clap::Args)]
pub struct ResumeArgs {
    /// [default: every pool]
    pool: Option<String>,
    #[command(flatten)]
    common: OverrideFlags,
}

#[derive(clap::Args)]
pub struct ScaleArgs {
    pool: String,
    workers: u32,
    /// Hand back to the policy after this long, such as 1h
    #[arg(long = "for", value_name = "TIME")]
    length: String,
    /// Let the count pass the pool's max and limits.max_workers
    #[arg(long)]
    above_max: bool,
    #[command(flatten)]
    common: OverrideFlags,
}

#[derive(clap::Args)]
struct OverrideFlags {
    #[command(flatten)]
    remote: DaemonFlags,
    #[command(flatten)]
    output: Output,
}

pub async fn pause(PauseArgs { pool, length, common }: PauseArgs) -> Result<()> {
    common
        .send(pool, OverrideAction::Pause, OverrideRequest { length, ..OverrideRequest::default() })
        .await
}

pub async fn resume(ResumeArgs { pool, common }: ResumeArgs) -> Result<()> {
    common.send(pool, OverrideAction::Resume, OverrideRequest::default()).await
}

pub async fn scale(
    ScaleArgs { pool, workers, length, above_max, common }: ScaleArgs,
) -> Result<()> {
    let request = OverrideRequest { workers: Some(workers), length: Some(length), above_max };
    common.send(Some(pool), OverrideAction::Scale, request).await
}

impl OverrideFlags {
    async fn send(
        self,
        pool: Option<String>,
        action: OverrideAction,
        request: OverrideRequest,
    ) -> Result<()> {
        let receipts =
            self.remote.client(None).set_override(pool.as_deref(), action, &request).await?;
        for warning in receipts.pools.iter().filter_map(|it| it.warning.as_ref()).unique() {
            eprintln!("warning: {warning}");
        }
        self.output.print(&receipts, |receipts| receipts.pools.iter().map(describe).join("\n"))
    }
}

fn describe(OverrideResult { pool, hold, .. }: &OverrideResult) -> String {
    let state = hold.map_or("scaled by its policy".into(), |hold| hold.to_string());
    format!("{}: {state}", plain(pool))
}
