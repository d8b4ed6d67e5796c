use anyhow::{Result, bail};
use serde_json::json;

use super::{client::Remote, output::Output, project, wait::Wait};
use crate::{
    broker::Broker, config::Flags, model::Count, workers::Engines, workers::discover_pools,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    output: Output,
}

pub async fn run(mut args: Args) -> Result<()> {
    // Draining needs no broker, so a project's name is enough.
    let has_broker = args.flags.load().is_ok();
    if !has_broker && (args.flags.project.is_some() || args.flags.namespace.is_some()) {
        args.flags.broker.url.get_or_insert_with(|| "amqp://localhost".into());
    }
    let settings = args.flags.load()?;
    let project = Wait::during("asking the engine", project::name(&settings)).await?;
    let running = args.remote.client(Some(settings.http.listen())).status().await;
    if running.is_ok_and(|status| status.project == project)
        || has_broker
            && Wait::during("asking the broker", Broker::new(&settings.broker)?.is_led(&project))
                .await
    {
        bail!(
            "queuepace is scaling project `{project}` and would start workers again: stop it first"
        );
    }
    let engines = Engines::new(&project);
    let found =
        Wait::during("asking the engine", discover_pools(&engines, &project, &settings)).await;
    eprintln!(
        "draining project `{project}`: each worker gets its stop signal, and should finish what \
         it holds. Press Ctrl-C to stop waiting: then queuepace kills none"
    );
    let drained = engines.down(&settings, &found.pools, |line| eprintln!("{line}")).await?;
    if settings.namespace.is_some() && !found.failures.is_empty() {
        bail!(found.failures.join("\nerror: "));
    }
    let text = |_: &_| format!("drained {}", Count(drained, "worker"));
    args.output.print(&json!({ "project": project, "drained": drained }), text)
}
