//! What a driver says about a device, for a report.

use serde_json::{Value, json};

use super::{VulkanBackend, physical::Physical};

/// Extensions whose names hold one of these bear on kernels, or on sharing work between devices.
const TELLING: [&str; 6] =
    ["cooperative", "external_memory", "external_semaphore", "memory_budget", "float8", "bfloat16"];

impl VulkanBackend {
    /// Its features, limits, heaps and queues, as a JSON object.
    pub(crate) fn facts(&self) -> Value {
        let physical = &self.device.physical;
        let names = physical.extensions.iter().filter_map(|it| it.extension_name_as_c_str().ok()?.to_str().ok());
        let extensions = Vec::from_iter(names.filter(|name| TELLING.iter().any(|word| name.contains(word))));
        json!({
            "features": self.features(),
            "runs_without": self.avoided_features(),
            "extensions": extensions.join(" "),
            "largest_buffer_bytes": self.capabilities.max_buffer,
            "largest_binding_bytes": self.capabilities.max_binding,
            "heaps": heaps(physical),
            "queues": queues(physical),
        })
    }
}

fn heaps(physical: &Physical) -> Vec<Value> {
    let heaps = physical.memory.memory_heaps_as_slice().iter().enumerate();
    let rows = heaps.map(|(index, heap)| {
        let types = physical.memory.memory_types_as_slice().iter().filter(|it| it.heap_index as usize == index);
        let mut types = Vec::from_iter(types.map(|it| format!("[{:?}]", it.property_flags)));
        types.sort();
        types.dedup();
        json!({"heap": index, "size_bytes": heap.size, "free_bytes": physical.heap_budget(index), "types": types.join(" ")})
    });
    rows.collect()
}

fn queues(physical: &Physical) -> Vec<Value> {
    let rows = (0..).zip(&physical.families).map(|(index, family)| {
        let purpose = match index {
            _ if index == physical.compute_family => Some("kernels"),
            _ if Some(index) == physical.transfer_family => Some("copies"),
            _ => None,
        };
        let flags = format!("{:?}", family.queue_flags);
        json!({"family": index, "queues": family.queue_count, "used_for": purpose, "flags": flags})
    });
    rows.collect()
}
