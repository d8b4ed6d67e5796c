//! The dashboard in real Chromium.

use std::fs;

use axum::{Router, response::Html, routing::get};

use crate::support::*;

const MARKUP: &str = "<img src=x onerror=alert(1)>";

/// How many heights the line of running workers has.
const LEVELS: &str = "new Set(document.querySelector('.chart .stairs .stroke:not(.key)')\
    ?.getAttribute('d').match(/,[0-9.]+/g)).size";

#[test]
fn the_page_follows_a_burst_takes_an_override_and_says_when_it_is_stale() {
    let rig = Rig::new();
    let (orders, odd) = (rig.queue("orders"), rig.queue(MARKUP));
    let pools = rig.pool(&orders, "sla = '5s'\nmax = 4", "") + &rig.pool(&odd, "sla = '5s'", "");
    let mut queuepace = rig.run_file(&pools);
    let browser = Browser::start();
    browser.open(&queuepace.url);
    browser.until_shown("h1", "All 2 pools are well");
    assert_eq!(browser.texts(".pool h2"), [MARKUP, "orders"]);
    browser.click("a.pool");
    browser.until_shown("h1", MARKUP);
    browser.until_shown(".chart", "Backlog");
    assert_eq!(browser.texts("main img"), [""; 0]);

    browser.open(&format!("{}/#pool=orders", queuepace.url));
    browser.until_shown("section", "None is running");
    orders.send(60, secs(1));
    eventually("four workers are listed", || browser.texts(".workers .good").len() == 4);
    eventually("the line of workers rises", || {
        browser.eval(LEVELS).as_u64().is_some_and(|levels| levels > 1)
    });
    browser.until_shown(".events li", "0 → ");
    browser.until_shown(".mark.up", "");
    browser.screenshot("burst");
    browser.click("#crumbs a");
    browser.until_shown("h1", "1 of 2 pools needs attention");
    assert_eq!(browser.texts(".pool h2"), ["orders", MARKUP]);
    browser.screenshot("overview");
    browser.click("a.pool");

    browser.click("[data-action=scale]");
    browser.fill("#hold [name=workers]", "2");
    browser.click("#hold .primary");
    browser.until_shown("#login[open]", "token");
    let token = fs::read_to_string(rig.folder().join("state/token")).unwrap();
    browser.fill("#login input", &token);
    browser.click("#login .primary");
    browser.until_shown(".note", "Held at 2 workers");
    eventually("two containers are left", || rig.workers().len() == 2);
    eventually("two workers are listed", || browser.texts(".workers li").len() == 2);
    orders.all_done_once();

    browser.eval("sessionStorage.clear()");
    browser.open(rig.ask(&queuepace, "dashboard")["url"].as_str().unwrap());
    browser.click("a.pool[href$=orders]");
    browser.click("[data-action=resume]");
    browser.until_shown(".events li", "Resumed");
    browser.eval("history.back()");
    assert!(!browser.eval("location.href").to_string().contains(&token));

    browser.open(&format!("{}/#pool=orders", queuepace.url));
    browser.emulate_screen(375, "dark");
    queuepace.stop("TERM");
    browser.until_shown("#banners", "queuepace does not answer");
    assert_eq!(browser.eval("document.documentElement.scrollWidth"), 375);
    browser.screenshot("stale");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn of_many_pools_the_troubled_are_shown_and_the_others_can_be_found() {
    let rig = Rig::new();
    let like = rig.pool(&rig.queue("orders"), "queue = 'orders'\nsla = '5s'\nmax = 0", "");
    let named = |name: String| like.replace("[pools.\"orders\"]", &format!("[pools.{name}]"));
    let amiss = named("z".into()).replace("queue = 'orders'", "queue = 'absent'");
    let queuepace =
        rig.run_file(&(String::from_iter((10..70).map(|n| named(format!("p{n}")))) + &amiss));
    let browser = Browser::start();
    browser.open(&queuepace.url);
    browser.until_shown("h1", "1 of 61 pools needs attention");
    browser.until_shown("main > p", "And 13 more pools");
    assert_eq!(browser.texts(".pool h2")[..2], ["z", "p10"]);
    browser.screenshot("many");

    browser.fill("#search", "P69");

    eventually("it is found", || browser.texts(".pool h2") == ["p69"]);
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn another_origin_or_a_rebound_name_can_neither_read_nor_change_anything() {
    let rig = Rig::new();
    let queuepace = rig.run(&rig.queue("orders"), "--sla 5s");
    queuepace.until_idle();
    let (url, browser) = (&queuepace.url, Browser::start());
    let other = serve(Router::new().route("/", get(Html("<title>another site</title>"))));
    browser.open(&format!("http://{other}"));
    assert_eq!(browser.eval("document.title"), "another site");

    let read = format!("fetch('{url}/api/v1/pools').then(it => it.text(), () => 'refused')");
    assert_eq!(browser.eval(&read), "refused");
    let pause = format!("{url}/api/v1/pools/orders/pause");
    browser.eval(&format!("fetch('{pause}', {{method: 'POST', mode: 'no-cors'}}).catch(() => 0)"));
    assert!(rig.ask(&queuepace, "status")["pools"][0]["hold"].is_null());

    for path in ["api/v1/pools", "api/v1/history", "api/v1/pools/orders/series", "metrics"] {
        let rebound = http_status(&format!("{url}/{path}"), "rebound.example");
        assert_eq!((rebound, http_status(&format!("{url}/{path}"), "localhost")), (401, 200));
    }
}

fn http_status(url: &str, host: &str) -> u16 {
    block_on(async { http().get(url).header("host", host).send().await.unwrap().status().into() })
}
