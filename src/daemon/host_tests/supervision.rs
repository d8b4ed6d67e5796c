//! A task panics or hangs.

use super::{HostFault, TwoHosts};

async fn one_daemon_with(fault: HostFault) -> TwoHosts {
    let mut hosts = TwoHosts::new(3);
    hosts.set_fault(0, fault);
    hosts.start(0).await;
    hosts
}

#[tokio::test(start_paused = true)]
async fn a_pool_s_task_that_panics_is_restarted_and_reported() {
    let mut hosts = one_daemon_with(HostFault::ReconcilerPanics).await;
    assert!(hosts.warnings(0).await.contains("has crashed"));
    assert!(hosts.is_healthy(0).await);
    hosts.run(5).await;
    assert!(!hosts.is_healthy(0).await);

    hosts.set_fault(0, None);
    hosts.run(5).await;
    assert_eq!(hosts.workers(), [3, 0]);
    hosts.run(60).await;
    assert_eq!((hosts.warnings(0).await.as_str(), hosts.is_healthy(0).await), ("", true));
}

#[tokio::test(start_paused = true)]
async fn a_pool_s_task_that_hangs_fails_the_health_check() {
    let mut hosts = one_daemon_with(HostFault::ReconcilerHangs).await;
    hosts.run(301).await;
    assert!(!hosts.is_healthy(0).await);
    assert!(hosts.warnings(0).await.contains("is stuck"));
}

#[tokio::test(start_paused = true)]
async fn a_lost_engine_or_broker_does_not_fail_the_health_check() {
    for fault in [HostFault::EngineUnreachable, HostFault::BrokerLost] {
        let mut hosts = one_daemon_with(fault).await;
        hosts.run(600).await;
        assert!(hosts.is_healthy(0).await, "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_peripheral_task_that_keeps_panicking_is_reported_and_stops_no_scaling() {
    let mut hosts = one_daemon_with(HostFault::GossipPanics).await;
    hosts.run(120).await;
    assert_eq!((hosts.workers(), hosts.is_healthy(0).await), ([3, 0], true));
    assert!(hosts.warnings(0).await.contains("the exchange with other instances has crashed"));
}

#[tokio::test(start_paused = true)]
async fn the_control_loop_is_restarted_with_its_overrides_until_it_keeps_panicking() {
    let mut hosts = TwoHosts::with_standby(3).await;
    hosts.hold(0, Some(1)).await;
    hosts.set_fault(0, HostFault::ControlLoopPanics);
    hosts.run(10).await;
    assert_eq!(hosts.workers(), [1, 0]);
    assert!(hosts.warnings(0).await.contains("the control loop has crashed"));

    for _ in 0..2 {
        hosts.set_fault(0, HostFault::ControlLoopPanics);
        hosts.run(10).await;
    }
    let exit = hosts.daemons[0].take().unwrap().task.await.unwrap();
    assert!(exit.unwrap_err().to_string().contains("keeps crashing"));
}
