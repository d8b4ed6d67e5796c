//! Size limits for all external input. Each is far above real use, and is listed in
//! docs/security.md. The `u64` limits are in bytes.

use std::{fs::File, io::Read, path::Path};

use bytesize::{ByteSize, GIB, KIB, MIB};

pub const SETTINGS_FILE: u64 = 16 * MIB;
pub const TRACE: u64 = 8 * GIB;
/// An env file, a secret, a certificate or a key.
pub const SMALL_FILE: u64 = MIB;
/// All of one service's labels that are settings.
pub const LABELS: u64 = 256 * KIB;
/// The body of a request to the HTTP API.
pub const REQUEST: u64 = 64 * KIB;
/// A response from the management API or the Prometheus plugin.
pub const BROKER_RESPONSE: u64 = 128 * MIB;
/// The response to a PromQL query.
pub const QUERY_RESPONSE: u64 = MIB;
/// One message with timing reports. Over ten thousand reports fit.
pub const REPORT: u64 = MIB;
/// The files that Compose wrote into one container, together.
pub const GIVEN_FILES_BYTES: u64 = 16 * MIB;

/// The addresses of one broker, or of one of its APIs.
pub const ADDRESSES: usize = 32;
/// The queues in a vhost, when the management API has to list them.
pub const LISTED_QUEUES: usize = 200_000;
/// The entries of these tables of the settings file.
pub const TABLES: [(&str, usize); 3] = [("pools", 20_000), ("metrics", 20_000), ("brokers", 1000)];
/// The items of lists with these keys, wherever they are.
pub const LISTS: [(&str, usize); 8] = [
    ("queue", 10_000),
    ("track", 100),
    ("step", 100),
    ("steps", 100),
    ("profile", 1000),
    ("sizes", 100),
    ("env_file", 100),
    ("webhook", 100),
];

/// Reads a text file. Reading stops after `max_bytes`, so an endless file is rejected too.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<String, String> {
    let name = path.display();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {name} ({error}): check its path and its owner"))?;
    if bytes.len() as u64 > max_bytes {
        return Err(format!("{name} is over the limit of {}: check the path", ByteSize(max_bytes)));
    }
    // A byte-order mark selects the encoding and is removed. UTF-16 without a mark decodes as valid
    // UTF-8 that is full of NUL characters.
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        return Err(format!("cannot read {name}: save it as UTF-8 text"));
    }
    Ok(text.into())
}
