use anyhow::{Context, Result};
use chrono::{TimeDelta, Utc};
use serde_json::json;

use super::{client::Remote, output::Output};
use crate::api::pass;

const LINK_LIFE: TimeDelta = TimeDelta::hours(12);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    remote: Remote,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<()> {
    let mut client = args.remote.client(None);
    let token =
        client.token.context("there is no token: pass queuepace's --state-dir, or --token")?;
    // A browser sends the fragment to no server, and the page takes it out of the address at once.
    let pass = pass(&token, (Utc::now() + LINK_LIFE).timestamp());
    // The login of a proxy before queuepace is not for a link.
    client.url.set_password(None).and(client.url.set_username("")).ok();
    client.url.set_fragment(Some(&format!("token={pass}")));
    args.output.print(&json!({ "url": client.url.as_str() }), |_| client.url.to_string())
}
