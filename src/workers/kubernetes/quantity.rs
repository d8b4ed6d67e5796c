//! Kubernetes quantities, such as `250m`, `128Mi` or `1e3`.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::Deserialize;

const KIB: f64 = 1024.0;

/// Each suffix with its factor.
const SUFFIXES: [(&str, f64); 16] = [
    ("", 1.0),
    ("n", 1e-9),
    ("u", 1e-6),
    ("m", 1e-3),
    ("k", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
    ("E", 1e18),
    ("Ki", KIB),
    ("Mi", KIB * KIB),
    ("Gi", KIB * KIB * KIB),
    ("Ti", KIB * KIB * KIB * KIB),
    ("Pi", KIB * KIB * KIB * KIB * KIB),
    ("Ei", KIB * KIB * KIB * KIB * KIB * KIB),
];

/// The limits, the requests or the usage of one container.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct ResourceList {
    cpu: Option<Quantity>,
    memory: Option<Quantity>,
}

/// A sum over the containers of a pod. A value is `None` unless every container has it.
#[derive(Clone, Copy, PartialEq)]
pub struct ResourceTotals {
    pub cpu_cores: Option<f64>,
    pub memory_bytes: Option<f64>,
}

impl ResourceTotals {
    pub fn sum<'a>(containers: impl Iterator<Item = &'a ResourceList> + Clone) -> Self {
        Self {
            cpu_cores: containers.clone().map(|list| parse(list.cpu.as_ref()?)).sum(),
            memory_bytes: containers.map(|list| parse(list.memory.as_ref()?)).sum(),
        }
    }
}

fn parse(Quantity(text): &Quantity) -> Option<f64> {
    SUFFIXES.iter().find_map(|(suffix, factor)| {
        let number: f64 = text.strip_suffix(suffix)?.parse().ok()?;
        Some(number * factor)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_in_each_of_their_forms() {
        for (text, value) in [
            ("250m", 0.25),
            ("2", 2.0),
            ("5000000n", 0.005),
            ("1e3", 1e3),
            ("1.5Ki", 1536.0),
            ("1G", 1e9),
        ] {
            assert!((parse(&Quantity(text.into())).unwrap() / value - 1.0).abs() < 1e-9, "{text}");
        }
        assert_eq!(parse(&Quantity::default()), None);
    }
}
