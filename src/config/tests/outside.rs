//! Addresses, secrets and limits.

use std::fs;

use super::*;

#[test]
fn a_cluster_is_several_hosts_or_several_urls() {
    for settings in [
        from_flags("--broker amqp://u:p,q@a,b:5673,[::1]/shop"),
        from_flags("--broker 'amqp://u:p,q@a/shop, amqp://u:p,q@b:5673/shop,amqp://[::1]'"),
        from_file("broker.url = ['amqp://u:p,q@a/shop', 'amqp://b:5673,[::1]']"),
    ] {
        let BrokerSettings { amqp, management, prometheus } = settings.unwrap().broker;
        assert_eq!(amqp.to_string(), "amqp://a:5672, amqp://b:5673, amqp://[::1]:5672");
        assert_eq!((&*amqp.vhost, amqp.login.password.expose()), ("shop", "p,q"));
        assert_eq!(prometheus[1].to_string(), "http://b:15692/");
        assert_eq!(management[2].login, Some(amqp.login));
    }
    let broker = from_flags("--broker amqp://a --management-url http://m:n@a:1,b:2/mq").unwrap();
    let [_, second] = &broker.broker.management[..] else { panic!("not two addresses") };
    assert_eq!((second.url.as_str(), &*second.login.clone().unwrap().user), ("http://b:2/mq", "m"));
}

#[test]
fn the_order_of_the_nodes_does_not_change_the_project() {
    let project = |hosts| {
        let line = format!("--broker amqp://{hosts} --queue q --image w --sla 5s");
        from_flags(&line).unwrap().fallback_project
    };
    assert_eq!(project("b,a"), project("a,b"));
}

#[test]
fn a_service_by_flags_is_looked_for_in_the_project_of_this_folder() {
    let by_flags = from_flags("--broker amqp://mq --queue q --service w --sla 5s").unwrap();
    let by_file = from_file("broker.url = 'amqp://mq'").unwrap();
    assert_eq!(by_flags.fallback_project, by_file.fallback_project);
}

#[test]
fn a_mistake_in_the_addresses_or_their_tls_is_named() {
    for (flags, remedy) in [
        ("amqp://a/one,amqp://b/two", "differ in their vhost"),
        ("amqps://a,amqp://b", "differ in their scheme"),
        ("amqp://u:s3cret@a,amqp://u:other@b", "differ in their login"),
        ("amqp://u:s3cret@a,", "--broker: the URL has"),
        ("amqps://a?cacertfile=ca.pem", "--tls-ca"),
        ("amqps://a?auth_mechanism=external", "--tls-cert"),
        ("amqp://a --tls-ca /dev/null", "--tls-ca: the address has no TLS"),
        ("amqps://a --tls-ca /dev/null", "--tls-ca: /dev/null holds no certificate"),
        ("amqps://a --tls-key /dev/null", "--tls-key: a key needs its certificate"),
    ] {
        let error = from_flags(&format!("--broker {flags}")).unwrap_err().0;
        assert!(error.contains(remedy) && !error.contains("s3cret"), "{flags}: {error}");
    }
}

#[test]
fn a_secret_comes_from_a_file_as_it_is_and_follows_that_file() {
    const AWKWARD: &str = " p@ss/#?%41,amqp://:${X}\"ü";
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("secret");
    fs::write(&path, format!("{AWKWARD}\r\n")).unwrap();
    let text = "broker.url = 'amqp://app:${file:secret}@mq'\nhttp.token = '${file:secret}'\n\
                [pools.q]\nsla = '5s'\n\
                docker = { image = 'w', env = { A = '${file:secret}', B = 'db://u:${PW}@db' } }";
    let file = File::new(&folder.path().join("q.toml"), text.into());
    let load = || Flags::default().load_with(Some(&file), |_| Some("a/b".into()));
    let settings = load().unwrap();
    let by_flag = from_flags(&format!("--broker 'amqp://app:${{file:{}}}@mq'", path.display()));
    let Target::Image(container) = &settings.pools[0].target else { panic!("not an image") };
    let env = Vec::from_iter(container.env.values().map(Secret::expose));
    assert_eq!(env, [AWKWARD, "db://u:a%2Fb@db"]);

    let secrets = [
        &settings.broker.amqp.login.password,
        &settings.broker.management[0].login.as_ref().unwrap().password,
        settings.http.token().unwrap(),
        &by_flag.unwrap().broker.amqp.login.password,
    ];
    let are = |text: &str| secrets.iter().all(|secret| secret.current().expose() == text);
    assert!(are(AWKWARD));
    fs::write(&path, "rotated\n").unwrap();
    assert!(are("rotated"));
    let reloaded = load().unwrap();
    assert!(reloaded.broker == settings.broker && reloaded.http == settings.http);
    fs::write(&path, "\n").unwrap();
    assert!(are(AWKWARD) && load().unwrap_err().0.contains("secret is empty"));
}

#[test]
fn a_flag_keeps_a_shell_s_variables_and_a_label_reads_no_file() {
    let line = "--broker amqp://mq --queue q --sla 5s --image w -- sh -c 'echo ${A} $${B}'";
    let Target::Image(container) = &from_flags(line).unwrap().pools[0].target else { panic!() };
    assert_eq!(container.command[2], "echo ${A} $${B}");

    let labels = |keys: &str| {
        let rules = format!("metrics.m.prometheus = {{ url = 'https://p', query = 'q', {keys} }}");
        from_labels(&[("queuepace.sla", "5s"), ("queuepace.rules", &rules)]).unwrap()
    };
    assert!(labels("token = '${file:/no/such/file}'").is_ok());
    assert!(labels("tls.ca = '/dev/null'").unwrap_err().0.contains("only the settings file"));
}

fn pools(count: usize) -> String {
    let pool = |n| {
        format!(
            "[pools.p{n}]\ncompose.service = 's{n}'\n\
             track = [{{ metric = 'm{n}', target = 1 }}, {{ metric = 'pools.p0.ready', target = 1 }}]\n\
             [metrics.m{n}]\npush = {{}}\n"
        )
    };
    format!("broker.url = 'amqp://mq'\n{}", String::from_iter((0..count).map(pool)))
}

#[test]
fn ten_thousand_pools_are_allowed_and_a_clash_among_them_is_found() {
    let text = pools(10_000);
    assert_eq!(from_file(&text).unwrap().pools.len(), 10_000);
    let error = from_file(&text.replace("'s9999'", "'s17'")).unwrap_err().0;
    assert!(error.contains("pools.p9999: pool `p17` scales"), "{error}");
}

#[test]
fn what_is_over_a_limit_is_refused_with_its_place_and_the_limit() {
    let list = |key: &str, item: &str, count| format!("{key} = [{}]", vec![item; count].join(","));
    let rule = format!("step = [{{ {} }}]", list("steps", "{}", 101));
    for (keys, expected) in [
        (list("queue", "'q'", 10_001), "pools.orders.queue: 10001 are over the limit of 10000"),
        (list("track", "{}", 101), "pools.orders.track: 101 are over the limit of 100"),
        (list("profile", "{}", 1001), "pools.orders.profile: 1001 are over the limit of 1000"),
        (rule, "q.toml:4: pools.orders.step.0.steps: 101 are over"),
        ("docker = { image = 'w', env_file = '/dev/zero' }".into(), "over the limit of 1.0 MiB"),
        ("sla = '${file:/dev/zero}'".into(), "over the limit of 1.0 MiB"),
    ] {
        let error = from_file(&format!("{HEAD}{keys}")).unwrap_err().0;
        assert!(error.contains(expected), "{error}");
    }
    let many = String::from_iter((0..20_001).map(|n| format!("[pools.p{n}]\n")));
    assert!(from_file(&many).unwrap_err().0.contains("pools: 20001 are over the limit of 20000"));
    assert!(File::read(Path::new("/dev/zero")).is_err_and(|it| it.0.contains("limit of 16.0 MiB")));
    let hosts = from_flags(&format!("--broker amqp://{}", ["mq"; 33].join(","))).unwrap_err();
    assert!(hosts.0.contains("over 32 addresses"));
    let label = from_labels(&[("queuepace.rules", &"#".repeat(300_000))]).unwrap().unwrap_err();
    assert!(label.0.contains("over the limit of 256.0 KiB"), "{label}");
}
