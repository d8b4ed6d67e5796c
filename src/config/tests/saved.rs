//! Files as people save them, and values as they type or paste them.

use std::fs;

use super::*;

const SETTINGS: &str = "broker.url = 'amqp://app:${file:secret}@mq'\n[pools.'účty']\nsla = '5s'\n\
                        docker = { image = 'w', env_file = 'env' }\n";

/// The password and the worker's variable, from three files that are written by `save`.
fn load(env: &str, save: impl Fn(&str, &str) -> Vec<u8>) -> Result<[String; 2], Invalid> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [("q.toml", SETTINGS), ("env", env), ("secret", "secret\n")] {
        fs::write(folder.path().join(name), save(name, text)).unwrap();
    }
    let config = Some(folder.path().join("q.toml"));
    let settings = Flags { config, ..Flags::default() }.load()?;
    let Target::Image(container) = &settings.pool("účty")?.target else { panic!("not an image") };
    let secrets = [&settings.broker.amqp.login.password, &container.env["CITY"]];
    Ok(secrets.map(|secret| secret.expose().into()))
}

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(order).collect()
}

#[test]
fn files_from_windows_read_as_clean_ones() {
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let encodings: [fn(&str) -> Vec<u8>; 3] =
        [|it| it.into(), |it| utf16(it, u16::to_le_bytes), |it| utf16(it, u16::to_be_bytes)];
    for encode in encodings {
        let read = load("export\u{a0}CITY=Plzeň\n", |_, text| encode(&windows(text)));
        assert_eq!(read.unwrap(), ["secret", "Plzeň"]);
    }
}

#[test]
fn what_would_reach_a_worker_or_the_broker_garbled_is_refused() {
    for (file, bytes, cause) in [
        ("secret", utf16("secret", u16::to_le_bytes), "secret: save it as UTF-8"),
        ("env", b"CITY=K\xf6ln".into(), "env: save it as UTF-8"),
        ("env", "CITY=“Brno”".into(), "env:1: the value begins with a curly quote"),
    ] {
        let read =
            load("CITY=x", |name, text| if name == file { bytes.clone() } else { text.into() });
        assert!(read.as_ref().is_err_and(|error| error.0.contains(cause)), "{cause}: {read:?}");
    }
}

#[test]
fn a_pasted_quote_or_space_is_named_only_where_it_is_the_cause() {
    for (line, cause) in [
        ("sla = “p95 < 5s”", "curly quotes"),
        ("sla = ‘5s’", "curly quotes"),
        ("sla\u{a0}= '5s'", "no-break space"),
        ("\u{a0}\u{a0}sla = '5s'", "no-break space"),
        ("\u{200b}sla = '5s'", "invisible character"),
        ("sla '5\u{a0}s' # “quick”", "expected `=`"),
    ] {
        let error = from_file(&format!("{HEAD}{line}\n")).unwrap_err().0;
        assert!(error.starts_with("q.toml:4: ") && error.contains(cause), "{line}: {error}");
    }
}

#[test]
fn letter_case_and_pasted_spaces_and_dashes_change_no_value() {
    let clean = [
        "p95 < 1 min 30 s",
        "any",
        "512 mb",
        "arrival_rate",
        "300 / min",
        "network_in",
        "10 MB/s",
        "true",
        "cpu",
        "max",
        "< 20 %",
        "-25%",
        "mon-fri",
        "Europe/Prague",
        "0 8 * * mon",
        "2027-11-26 08:00",
    ];
    let read = |values: [String; 16]| {
        let [
            sla,
            when,
            memory,
            metric,
            rate,
            network,
            bytes,
            yes,
            cpu,
            max,
            below,
            change,
            days,
            zone,
            cron,
            date,
        ] = values;
        let settings = from_file(&format!(
            "{HEAD}sla = '{sla}'\nscale_in_when = '{when}'\n\
             docker = {{ image = 'w', memory = '{memory}' }}\n\
             track = [{{ metric = '{metric}', target = '{rate}', per_worker = '{yes}' }}, \
                      {{ metric = '{network}', target = '{bytes}' }}]\n\
             step = [{{ metric = '{cpu}', aggregate = '{max}', \
                        steps = [{{ when = '{below}', change = '{change}' }}] }}]\n\
             profile = [{{ name = 'a', days = '{days}', timezone = '{zone}' }}, \
                        {{ name = 'b', cron = '{cron}' }}, \
                        {{ name = 'c', start = '{date}', end = '2028-01-01' }}]"
        ));
        settings.unwrap().pools
    };
    let expected = read(clean.map(String::from));
    assert_eq!(read(clean.map(str::to_uppercase)), expected);
    assert_eq!(read(clean.map(|text| text.replace(' ', "\u{a0}"))), expected);
    assert_eq!(read(clean.map(|text| text.replace("-25", "−25").replace("n-f", "n–f"))), expected);
}
