use anyhow::{Context, Result};
use serde_json::json;
use url::form_urlencoded::Serializer;

use super::{client::Remote, output::Output};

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
    let fragment = Serializer::new(String::new()).append_pair("token", token.expose()).finish();
    client.url.set_fragment(Some(&fragment));
    args.output.print(&json!({ "url": client.url.as_str() }), |_| client.url.to_string())
}
