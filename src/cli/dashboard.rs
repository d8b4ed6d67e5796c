use anyhow::{Context, Result};
use chrono::{TimeDelta, Utc};
use serde_json::json;

use super::{client::DaemonFlags, output::Output};
use crate::api::temporary_token;

const LINK_LIFETIME: TimeDelta = TimeDelta::hours(12);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    remote: DaemonFlags,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: Args) -> Result<()> {
    let mut client = args.remote.client(None);
    let token =
        client.token.context("there is no token: pass queuepace's --state-dir, or --token")?;
    let link_token = temporary_token(&token, (Utc::now() + LINK_LIFETIME).timestamp());
    // The URL may have the credentials of a reverse proxy, which must not be in the link.
    client.url.set_password(None).and(client.url.set_username("")).ok();
    // A browser does not send the fragment to the server, and the page removes it from the URL.
    client.url.set_fragment(Some(&format!("token={link_token}")));
    args.output.print(&json!({ "url": client.url.as_str() }), |_| client.url.to_string())
}
