//! The Prometheus query to suggest for a resource that a cluster does not measure.

use crate::model::Resource;

/// A query of cAdvisor's metrics for the average use of one resource by a pool's workers.
pub struct CadvisorQuery {
    pub resource: Resource,
    /// The PromQL label matchers that select the pool's containers.
    pub selector: String,
    /// The label that tells one worker from another.
    pub worker_label: &'static str,
}

impl CadvisorQuery {
    /// Tells the user to run this query, because the named engine does not measure the resource.
    pub fn advice(&self, engine: &str) -> String {
        format!(
            "{engine} does not measure it: define a metric of your own from a Prometheus that \
             scrapes cAdvisor, with the query avg({})",
            self.usage_per_worker()
        )
    }

    fn usage_per_worker(&self) -> String {
        let selector = &self.selector;
        match self.resource {
            Resource::Cpu => format!("100 * {}", self.rate_per_worker("cpu_usage_seconds")),
            Resource::Memory => format!(
                "100 * container_memory_working_set_bytes{{{selector}}} \
                 / container_spec_memory_limit_bytes{{{selector}}}"
            ),
            Resource::NetworkIn => self.rate_per_worker("network_receive_bytes"),
            Resource::NetworkOut => self.rate_per_worker("network_transmit_bytes"),
            Resource::DiskRead => self.rate_per_worker("fs_reads_bytes"),
            Resource::DiskWrite => self.rate_per_worker("fs_writes_bytes"),
        }
    }

    fn rate_per_worker(&self, counter: &str) -> String {
        let Self { selector, worker_label, .. } = self;
        format!("sum by ({worker_label}) (rate(container_{counter}_total{{{selector}}}[1m]))")
    }
}
