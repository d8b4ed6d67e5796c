//! What comes over the network and is too large.

use axum::{Router, http::StatusCode};

use crate::support::*;

#[test]
fn a_request_or_an_answer_over_its_limit_is_refused_and_the_limit_named() {
    let rig = Rig::new();
    let server = serve(Router::new().fallback(async || " ".repeat(2 << 20)));
    let pool = rig.pool(&rig.queue("orders"), "track = [{ metric = 'm', target = 1 }]", "");
    let queuepace = rig.run_file(&format!(
        "[http]\ntoken = 't'\n{pool}[metrics.m]\nprometheus = {{ url = 'http://{server}', query = 'm' }}"
    ));

    queuepace.until("the answer is dropped", |pool| pool.warns("the answer is over 1.0 MiB"));
    let (status, text) = block_on(async {
        let request = http().put(format!("{}/api/v1/metrics/m", queuepace.url)).bearer_auth("t");
        let response = request.body(" ".repeat(65 << 10)).send().await.unwrap();
        (response.status(), response.text().await.unwrap())
    });
    assert!(status == StatusCode::PAYLOAD_TOO_LARGE && text.contains("64.0 KiB"), "{text}");
}

#[test]
fn a_pattern_counts_seven_hundred_queues() {
    // So many queues would slow down the shared broker's APIs for every other test.
    scenarios::assert_a_pattern_counts(&Rig::on(Broker::start()), 700);
}
