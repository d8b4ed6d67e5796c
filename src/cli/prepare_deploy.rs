//! `queuepace prepare-deploy` keeps a Compose service's workers consuming through a deploy.

use anyhow::{Result, bail};
use futures_util::future::join_all;
use itertools::Itertools;
use serde_json::json;

use super::{client::DaemonFlags, output::Output, project, spinner::Spinner};
use crate::{
    broker::Broker,
    config::{Flags, Invalid, PoolSettings, Settings, Target},
    model::Status,
    workers::{DiscoveredPools, Engines, discover_pools},
};

#[derive(clap::Args)]
pub struct Args {
    /// The pools or services that will be deployed [default: all pools of Compose services]
    #[arg(value_name = "POOL")]
    pools: Vec<String>,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    remote: DaemonFlags,
    #[command(flatten)]
    output: Output,
}

pub async fn run(args: Args) -> Result<()> {
    let settings = args.flags.load()?;
    let state = args.remote.state_dir();
    let owner = Spinner::during("asking the engine", project::find(&settings, &state)).await?;
    let project = owner.project().to_owned();
    let engines = Engines::new(&owner).needing_all_compose_pools();
    let discovery = discover_pools(&engines, owner.stack(), &settings);
    let discovered = Spinner::during("asking the engine", discovery).await;
    let pools = pools_to_prepare(&discovered, &args.pools, owner.stack())?;
    let status = args.remote.client(Some(settings.http.listen())).status().await.ok();
    let status = status.filter(|status| status.project == project && !status.dry_run);
    let status = status.filter(|_| !project::only_a_namesake_runs(&owner, &state));
    ensure_scaled(&settings, &project, status.as_ref(), &pools).await?;

    let progress = |line| eprintln!("{line}");
    let outcomes = join_all(pools.iter().map(|pool| engines.prepare_deploy(pool, progress))).await;
    let mut prepared = Vec::new();
    let mut errors = Vec::new();
    for (pool, outcome) in pools.iter().zip(outcomes) {
        match outcome {
            Ok(true) => prepared.push(&pool.name),
            Ok(false) => progress(format!("pool `{}`: its service does not run", pool.name)),
            Err(error) => errors.push(format!("pool `{}`: {error:#}", pool.name)),
        }
    }
    if !errors.is_empty() {
        bail!(errors.join("\nerror: "));
    }
    let text = |_: &_| "ready: run `docker compose up -d`".to_owned();
    args.output.print(&json!({ "project": project, "prepared": prepared }), text)
}

/// Fails if a pool that will be deployed may be missing, as Compose would stop all its workers.
fn pools_to_prepare<'a>(
    discovered: &'a DiscoveredPools,
    names: &[String],
    project: &str,
) -> Result<Vec<&'a PoolSettings>> {
    let selected = select(&discovered.pools, names, project);
    if names.is_empty() || selected.is_err() {
        if !discovered.failures.is_empty() {
            bail!(discovered.failures.join("\nerror: "));
        }
        if !discovered.problems.is_empty() {
            bail!(Invalid(discovered.problems.join("\nerror: ")));
        }
    }
    Ok(selected?)
}

/// The Compose pools that `names` select, or all of them if there is no name.
fn select<'a>(
    pools: &'a [PoolSettings],
    names: &[String],
    project: &str,
) -> Result<Vec<&'a PoolSettings>, Invalid> {
    let mut pools =
        pools.iter().filter(|pool| matches!(pool.target, Target::Compose { .. })).collect_vec();
    if pools.is_empty() {
        return Err(Invalid(format!(
            "project `{project}` has no pool of a Compose service: check --project. Other pools \
             need no preparation"
        )));
    }
    let has_name = |pool: &PoolSettings, name: &String| {
        pool.name == *name || matches!(&pool.target, Target::Compose { service } if service == name)
    };
    if let Some(unknown) = names.iter().find(|name| !pools.iter().any(|it| has_name(it, name))) {
        let known = pools.iter().map(|pool| format!("`{}`", pool.name)).join(", ");
        return Err(Invalid(format!(
            "`{unknown}` is no pool of a Compose service: choose from {known}"
        )));
    }
    pools.retain(|pool| names.is_empty() || names.iter().any(|name| has_name(pool, name)));
    Ok(pools)
}

/// The leader replaces the workers. `status` is that of an instance on this host, if one answers.
async fn ensure_scaled(
    settings: &Settings,
    project: &str,
    status: Option<&Status>,
    pools: &[&PoolSettings],
) -> Result<()> {
    let Some(status) = status else {
        let broker = Broker::new(&settings.broker)?;
        if !Spinner::during("asking the broker", broker.has_leader(project)).await {
            bail!(
                "no queuepace is scaling project `{project}`, so nothing would replace its \
                 workers: start `queuepace run`, or run `docker compose up -d` without preparing it"
            );
        }
        return Ok(());
    };
    let paused =
        status.pools.iter().filter(|it| it.hold.is_some_and(|hold| hold.workers.is_none()));
    match paused.map(|it| &it.name).find(|name| pools.iter().any(|pool| pool.name == **name)) {
        Some(name) => bail!("pool `{name}` is paused: run `queuepace resume {name}` first"),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::config::File;

    #[test]
    fn an_incomplete_search_fails_unless_all_named_pools_were_found() {
        let text =
            "broker.url = 'amqp://mq'\npools.orders = { sla = '5s', compose.service = 'worker' }";
        let file = File::new(Path::new("queuepace.toml"), text.into());
        let pools = Flags::default().load_with(Some(&file), |_| None).unwrap().pools;
        let complete = DiscoveredPools { pools, ..DiscoveredPools::default() };
        assert_eq!(pools_to_prepare(&complete, &[], "shop").unwrap().len(), 1);

        for discovered in [
            DiscoveredPools { problems: vec!["the cause".into()], ..complete.clone() },
            DiscoveredPools { failures: vec!["the cause".into()], ..complete.clone() },
        ] {
            let prepare = |names: &[String]| {
                let pools = pools_to_prepare(&discovered, names, "shop");
                pools.map(|pools| pools.len()).map_err(|error| error.to_string())
            };
            assert_eq!(prepare(&[]), Err("the cause".into()));
            assert_eq!(prepare(&["worker".into(), "mailer".into()]), Err("the cause".into()));
            assert_eq!(prepare(&["worker".into()]), Ok(1));
        }
    }
}
