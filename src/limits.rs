//! The most that queuepace takes of anything from outside. Each is far above real use, and is in the
//! table of docs/security.md.

use std::{fs::File, io::Read, path::Path};

use bytesize::{ByteSize, GIB, KIB, MIB};

pub const SETTINGS_FILE: u64 = 16 * MIB;
pub const TRACE: u64 = 8 * GIB;
/// An env file, a secret, a certificate or a key.
pub const SMALL_FILE: u64 = MIB;
/// All of one service's labels that are settings.
pub const LABELS: u64 = 256 * KIB;
pub const REQUEST: u64 = 64 * KIB;
pub const BROKER_ANSWER: u64 = 128 * MIB;
pub const QUERY_ANSWER: u64 = MIB;
/// Room for over ten thousand reports.
pub const REPORT: u64 = MIB;

/// The addresses of one broker, or of one of its APIs.
pub const ADDRESSES: usize = 32;
/// The queues of a vhost that is listed.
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

/// A file's text. It stops reading at `most` bytes, so an endless file is refused too.
pub fn read_text(path: &Path, most: u64) -> Result<String, String> {
    let (mut bytes, name) = (Vec::new(), path.display());
    (File::open(path).and_then(|file| file.take(most + 1).read_to_end(&mut bytes)))
        .map_err(|error| format!("cannot read {name} ({error}): check its path and its owner"))?;
    if bytes.len() as u64 > most {
        return Err(format!("{name} is over the limit of {}: check the path", ByteSize(most)));
    }
    // This follows and drops a byte-order mark. UTF-16 without one passes for UTF-8 full of zeros.
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    (!malformed && !text.contains('\0'))
        .then(|| text.into())
        .ok_or_else(|| format!("cannot read {name}: save it as UTF-8 text"))
}
