//! `queuepace down` drains a project's workers and undoes its scaling.

use anyhow::{Result, bail};
use serde_json::json;

use super::{client::DaemonFlags, output::Output, project, spinner::Spinner};
use crate::{
    broker::{Broker, QueueSource},
    config::{Flags, PoolSettings, Settings},
    model::{Consumer, Count},
    workers::{Engines, discover_pools},
};

/// Makes the settings valid when no broker is configured. Nothing connects to it.
const PLACEHOLDER_BROKER_URL: &str = "amqp://localhost";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    remote: DaemonFlags,
    #[command(flatten)]
    output: Output,
}

pub async fn run(mut args: Args) -> Result<()> {
    // Draining needs no broker, so a project's name is enough.
    let has_broker = args.flags.load().is_ok();
    if !has_broker && (args.flags.project.is_some() || args.flags.namespace.is_some()) {
        args.flags.broker.url.get_or_insert_with(|| PLACEHOLDER_BROKER_URL.into());
    }
    let settings = args.flags.load()?;
    let owner = if has_broker {
        let state = args.remote.state_dir();
        Spinner::during("asking the engine", project::find(&settings, &state)).await?
    } else {
        Spinner::during("asking the engine", project::find_by_name(&settings)).await?
    };
    let project = owner.project().to_owned();
    let local_status = args.remote.client(Some(settings.http.listen())).status().await;
    let may_be_own = !project::only_a_namesake_runs(&owner, &args.remote.state_dir());
    let mut is_being_scaled = may_be_own && local_status.is_ok_and(|it| it.project == project);
    if !is_being_scaled && has_broker {
        // An instance on another host holds the project's leader lock.
        let broker = Broker::new(&settings.broker)?;
        is_being_scaled = Spinner::during("asking the broker", broker.has_leader(&project)).await;
    }
    if is_being_scaled {
        bail!(
            "queuepace is scaling project `{project}` and would start workers again: stop it first"
        );
    }
    let engines = Engines::new(&owner);
    let discovered =
        Spinner::during("asking the engine", discover_pools(&engines, &project, &settings)).await;
    for pool in &discovered.pools {
        // An engine that fails here fails again in the drain, which reports it.
        let consumers = async { consumers_of(pool, Some(&settings).filter(|_| has_broker)?).await };
        engines.adopt(pool, Box::pin(consumers)).await.ok();
    }
    eprintln!(
        "draining project `{project}`: each worker gets its stop signal, and should finish what \
         it holds. Press Ctrl-C to stop waiting: then queuepace kills none"
    );
    let drained = engines.down(&settings, &discovered.pools, |line| eprintln!("{line}")).await?;
    // Annotated workloads are found only by the search, so a failed search may have missed some.
    if settings.namespace.is_some() && !discovered.failures.is_empty() {
        bail!(discovered.failures.join("\nerror: "));
    }
    let text = |_: &_| format!("drained {}", Count(drained, "worker"));
    args.output.print(&json!({ "project": project, "drained": drained }), text)
}

async fn consumers_of(pool: &PoolSettings, settings: &Settings) -> Option<Vec<Consumer>> {
    let (_, broker) = settings.all_brokers().find(|(name, _)| *name == pool.broker)?;
    Broker::new(broker).ok()?.consumers(&pool.queues).await.ok()
}
