use std::{collections::HashMap, path::Path};

use clap::Parser;

use super::{values::Parse, *};

mod outside;
mod saved;

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    flags: Flags,
}

fn from_flags(line: &str) -> Result<Settings, Invalid> {
    let words = shell_words::split(&format!("queuepace {line}")).unwrap();
    CommandLine::parse_from(words).flags.load_with(None, |_| None)
}

pub(super) fn from_file(text: &str) -> Result<Settings, Invalid> {
    let file = File::new(Path::new("q.toml"), text.into());
    Flags::default().load_with(Some(&file), |name| (name == "PASSWORD").then(|| "s\"3cret".into()))
}

fn from_labels(labels: &[(&str, &str)]) -> Option<Result<PoolSettings, Invalid>> {
    let labels: HashMap<_, _> = labels.iter().map(|&(k, v)| (k.into(), v.into())).collect();
    pool_from_labels(
        "orders",
        &ServiceRef::Compose("orders".into()),
        &labels,
        &CustomMetrics::new(),
    )
}

const HEAD: &str = "[broker]\nurl = 'amqp://app:${PASSWORD}@mq'\n[pools.orders]\n";

#[test]
fn flags_a_file_and_labels_give_the_same_pool() {
    let flags = from_flags(
        "--broker amqp://mq --queue orders --queue refunds --service orders --sla 5s --max 20",
    );
    let file = from_file(&format!(
        "{HEAD}queue = ['orders', 'refunds']\nsla = 'p95 < 5s'\nmax = '${{MAX:-20}}'\n\
         compose.service = 'orders'"
    ));
    let labels = from_labels(&[
        ("queuepace.queue", "orders, refunds"),
        ("queuepace.sla", "P95<=5000ms"),
        ("queuepace.max", "20"),
        ("queuepace.pool", "orders"),
    ]);
    let pool = labels.unwrap().unwrap();
    assert_eq!((pool.policy.default_profile.min, pool.policy.default_profile.max), (1, 20));
    assert_eq!(flags.unwrap().pools, std::slice::from_ref(&pool));
    assert_eq!(file.unwrap().pools, [pool]);
    assert!(from_labels(&[("queuepace.project", "shop"), ("other", "x")]).is_none());
}

#[test]
fn a_mistake_in_a_file_has_its_line_and_remedy() {
    for (lines, expected) in [
        ("sla = 'p95<5'", "q.toml:5: pools.orders.sla: `5` has no unit: write 5s"),
        (
            "sla = '5s'\nmaxx = 3",
            "q.toml:6: pools.orders.maxx: unknown key `maxx`: did you mean `max`",
        ),
        ("sla = '5s'\nmin = 11", "q.toml:6: pools.orders.min: min (11) is above max (10)"),
        ("sla = '5s'\nmax = -1", "q.toml:6: pools.orders.max: `-1` is not a whole number"),
        ("sla = '${SLA}'", "q.toml:5: pools.orders.sla: the environment variable SLA is not set"),
        ("sla = 5s", "q.toml:5: this is not valid TOML"),
        ("", "q.toml:3: pools.orders: the pool has no policy"),
        (
            "sla = '5s'\ndocker.env = 'A=s3cret'",
            "q.toml:6: pools.orders.docker.env: expected a map",
        ),
        ("sla = '5s'\ndocker.memory = '512'", "q.toml:6: pools.orders.docker.memory: `512` is not"),
    ] {
        let error = from_file(&format!("{HEAD}docker.image = 'w'\n{lines}")).unwrap_err().0;
        assert!(error.starts_with(expected) && !error.contains("3cret"), "{error}");
    }
}

#[test]
fn a_mistake_in_a_flag_or_label_names_it() {
    let flag = from_flags("--broker amqp://mq --queue q --image w --sla 5s --min 3 --max 2");
    assert!(flag.unwrap_err().0.starts_with("--min: min (3) is above max (2)"));
    let label = from_labels(&[("queuepace.sla", "p95<5")]).unwrap().unwrap_err().0;
    assert!(label.starts_with("service `orders`, label queuepace.sla: `5` has no unit"), "{label}");
}

#[test]
fn a_url_means_what_its_writer_meant() {
    for (url, vhost, password) in [
        ("amqp://u:p@mq", "/", "p"),
        ("amqp://u:p@mq/", "/", "p"),
        ("amqp://u:p@mq/%2f", "/", "p"),
        ("amqp://u:p@mq//", "/", "p"),
        ("amqp://u:p@ss@mq/a/b", "a/b", "p@ss"),
        ("AMQP://u:100%@mq:5672/a%2Fb?heartbeat=9", "a/b", "100%"),
        ("amqp://u:a%2Fb@mq", "/", "a/b"),
    ] {
        let amqp = AmqpSettings::parse(url).unwrap();
        assert_eq!((&*amqp.vhost, amqp.login.password.expose()), (vhost, password), "{url}");
        assert_eq!(amqp.to_string(), "amqp://mq:5672");
    }
    for url in ["amqp://u:12/s3cret@mq", "amqp://u:s3cret#@mq", "amqp://u:s3cret"] {
        let error = AmqpSettings::parse(url).unwrap_err();
        assert!(error.contains("%2F") && !error.contains("s3cret"), "{error}");
    }
}

#[test]
fn with_amqps_no_default_api_is_plain_text() {
    let broker = from_flags("--broker amqps://u:p@mq").unwrap().broker;
    let urls = broker.management.iter().chain(&broker.prometheus).map(|api| api.url.as_str());
    assert_eq!(Vec::from_iter(urls), ["https://mq/", "https://mq:15671/", "https://mq:15691/"]);
}

#[test]
fn a_container_is_read_whole_and_its_environment_stays_secret() {
    let folder = tempfile::tempdir().unwrap();
    let env = folder.path().join("env");
    let lines = "\u{feff}A=1\r\n\r\n# note\rexport B = \"x # y\" # note\r\nC=s3cret$x # note\r\n";
    std::fs::write(&env, lines).unwrap();
    let settings = from_file(&format!(
        "\u{feff}{HEAD}sla = '5s'\r\n[pools.orders.docker]\nimage = 'w'\nenv_file = {env:?}\n\
         env = {{ A = 2, D = '$${{HOME}}' }}\ncommand = \"run 'a b'\"\nmemory = '1.5 GB'"
    ));
    let settings = settings.unwrap();
    let Target::Image(container) = &settings.pools[0].target else { panic!("not an image") };
    let values = Vec::from_iter(container.env.values().map(Secret::expose));
    assert_eq!(values, ["2", "x # y", "s3cret$x", "${HOME}"]);
    assert_eq!(container.command, ["run", "a b"]);
    assert_eq!(container.memory, Some(3 << 29));
    assert_eq!(settings.broker.amqp.login.password.expose(), "s\"3cret");
    assert!(!format!("{settings:?}").contains("3cret"));
}

#[test]
fn a_mistake_in_a_rule_or_profile_has_its_line_and_remedy() {
    let track = |keys| format!("[[pools.orders.track]]\n{keys}");
    let step = |keys| format!("[[pools.orders.step]]\nmetric = 'cpu'\n{keys}");
    let steps =
        |second| step(format!("steps = [\n{{ when = '> 50', change = '+1' }},\n{{ {second} }}]"));
    let profile = |keys| format!("[[pools.orders.profile]]\nname = 'a'\n{keys}");
    for (lines, line, remedy) in [
        (track("metric = 'backlog_per_wrker'\ntarget = 1"), 6, "mean `backlog_per_worker`?"),
        (track("metric = 'critical_time'\ntarget = '1s'"), 6, "mean `critical_time_p95`?"),
        (track("metric = 'zzz'\ntarget = 1"), 6, "or define it under [metrics]"),
        (
            track("metric = 'pools.mail.backlog'\ntarget = 1"),
            6,
            "no pool `mail`: use one of orders",
        ),
        (track("metric = 'queues.a.b.cpu'\ntarget = 1"), 6, "a queue has no cpu"),
        (track("metric = 'backlog'\ntarget = '5s'"), 7, "`5s` does not fit backlog: write a plain"),
        (track("metric = 'oldest_age'\ntarget = 5"), 7, "write a length of time"),
        (track("metric = 'utilization'\ntarget = 0.7"), 7, "such as 70%"),
        (track("metric = 'cpu'\ntarget = 0"), 7, "above zero"),
        (track("metric = 'cpu'\ntarget = 5\nper_worker = true"), 8, "leave this out"),
        (track("metric = 'cpu'\ntarget = 5\nwindow = '0s'"), 8, "whole seconds"),
        (steps("when = '< 60', change = '-1'"), 9, "`> 50` and `< 60` contradict each other"),
        (steps("when = '60', change = '+2'"), 9, "begin it with >"),
        (steps("when = '> 2s', change = '+2'"), 9, "write a percentage"),
        (steps("when = '> 60', change = 2"), 9, "with its sign and in quotes"),
        (step("steps = []".into()), 7, "add a step"),
        (step("steps = []\ngrain = '7s'\nwindow = '1m'".into()), 9, "whole grains of 7s"),
        (step("steps = []\naggregate = 'median'".into()), 8, "average, min, max, total"),
        (profile("days = 'mon'\ntimezone = 'Europe/Prag'"), 8, "mean `Europe/Prague`?"),
        (profile("days = 'mon'\ntimezone = 'new york'"), 8, "mean `America/New_York`?"),
        (profile("days = 'mon'\ntimezone = 'Pacific Standard Time'"), 8, "use an IANA name"),
        (profile("start = '2027-11-29'\nend = '2027-11-26'"), 8, "not after the start"),
        (profile("start = '11/26/2027'\nend = '2027-11-29'"), 7, "like 2027-11-26 08:00"),
        (profile("start = '2027-11-26'"), 5, "both `start` and `end`"),
        (profile("days = 'mon-fry'"), 7, "like mon-fri"),
        (profile("from = '8am'"), 7, "like 08:00"),
        (profile("cron = '0 8 * * ? *'"), 7, "minute, hour, day, month and weekday"),
        (profile("cron = '0 8 30 2 *'"), 7, "never comes"),
        (profile("days = 'mon'\nmin = 11"), 8, "min (11) is above max (10)"),
        ("sla = '5s'\nmin = 3\n[limits]\nmax_workers = 2".into(), 8, "add up to 3"),
        ("sla = '5s'\n[metrics.cpu]\npush = {}".into(), 6, "is a built-in metric"),
        ("sla = '5s'\n[metrics.jobs]".into(), 6, "needs one source"),
    ] {
        let error = from_file(&format!("{HEAD}docker.image = 'w'\n{lines}")).unwrap_err().0;
        assert!(
            error.starts_with(&format!("q.toml:{line}: ")) && error.contains(remedy),
            "{error}"
        );
    }
}

#[test]
fn a_label_holds_the_same_rules_as_a_file() {
    let rules = "track = [{ metric = 'jobs', target = 5 }]\n\
                 step = [{ metric = 'cpu', steps = [{ when = '> 70%', change = '+1' }] }]\n\
                 profile = [{ name = 'night', from = '22:00', to = '06:00', max = 2 }]\n\
                 [metrics.jobs]\npush = { expires = '5m' }";
    let file = from_file(&format!("{HEAD}compose.service = 'orders'\npriority = 2\n{rules}"));
    let label = from_labels(&[("queuepace.rules", rules), ("queuepace.priority", "2")]);
    assert_eq!(file.unwrap().pools, [label.unwrap().unwrap()]);

    let wrong = from_labels(&[("queuepace.rules", &rules.replace("'cpu'", "'cpus'"))]);
    let error = wrong.unwrap().unwrap_err().0;
    assert!(error.contains("label queuepace.rules:2: step.0.metric: unknown metric"), "{error}");
}

#[test]
fn a_profile_inherits_what_it_does_not_set_and_rules_only_as_a_whole() {
    let settings = from_file(&format!(
        "{HEAD}docker.image = 'w'\nsla = '5s'\nmin = 2\ndefault = 3\n\
         track = [{{ metric = 'cpu', target = 50 }}]\nprofile = [\
         {{ name = 'off', days = 'sun', max = 0, sla = 'off' }},\
         {{ name = 'own', days = 'sat', step = [\
            {{ metric = 'ready', steps = [{{ when = '> 0', change = '+1' }}] }}] }}]"
    ));
    let policy = &settings.unwrap().pools[0].policy;
    let [(_, off), (_, own)] = &policy.scheduled[..] else { panic!("not two profiles") };
    assert_eq!((off.min, off.max, off.min_without_metrics, off.sla), (0, 0, 0, None));
    assert_eq!(
        (own.min, own.max, own.min_without_metrics, own.sla),
        (2, 10, 3, policy.default_profile.sla)
    );
    assert!(matches!(policy.rules_of(off), [Rule::Track(_)]));
    assert!(matches!(policy.rules_of(own), [Rule::Steps(_)]));
}
