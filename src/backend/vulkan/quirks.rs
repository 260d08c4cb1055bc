//! What drivers are known to get wrong, as a table. `trust` finds the rest by trying.

use ash::vk::DriverId;

use super::hardware::{Class, Feature};

/// What tells the devices with a quirk from others.
#[derive(Clone, Debug)]
pub(super) struct Traits {
    pub name: String,
    pub class: Class,
    pub driver: DriverId,
    /// Whether a shader may ask for subnormal halves to be kept.
    pub preserves_subnormals: bool,
    /// Whether the subgroup size has a range, and a pipeline cannot ask for one.
    pub subgroups_vary: bool,
    /// Whether a row of a matrix fills a subgroup exactly.
    pub matrices_fill_subgroups: bool,
    pub fast_mixed_sign_dots: bool,
    /// NVIDIA's alone.
    pub warps_per_multiprocessor: Option<u32>,
}

pub(super) struct Quirk {
    pub feature: Feature,
    pub reason: &'static str,
    applies: fn(&Traits) -> bool,
}

const QUIRKS: &[Quirk] = &[
    Quirk {
        feature: Feature::NativeScales,
        reason: "the driver may flush them to zero, and cannot be asked not to",
        // These two keep them unasked.
        applies: |it| !it.preserves_subnormals && ![DriverId::MESA_RADV, DriverId::MESA_LLVMPIPE].contains(&it.driver),
    },
    Quirk {
        feature: Feature::Subgroups,
        reason: "their size varies and cannot be pinned",
        // Others keep to their default size unless a pipeline lets it vary. On Apple's own GPUs it is always 32.
        applies: |it| it.driver == DriverId::MOLTENVK && it.subgroups_vary && !it.name.starts_with("Apple"),
    },
    Quirk {
        feature: Feature::Subgroups,
        reason: "MoltenVK gets them wrong on AMD's cards",
        applies: |it| it.driver == DriverId::MOLTENVK && it.class == Class::Amd,
    },
    Quirk {
        feature: Feature::MatrixAttention,
        reason: "NVIDIA's compiler gets such kernels wrong for Turing",
        // Later generations have 48 or 64, and earlier ones no matrix units.
        applies: |it| it.driver == DriverId::NVIDIA_PROPRIETARY && it.warps_per_multiprocessor == Some(32),
    },
    Quirk {
        feature: Feature::Matrices,
        reason: "the driver emulates them on cards older than RDNA 3",
        // Dot products of mixed signs came with the same generation.
        applies: |it| {
            [DriverId::AMD_PROPRIETARY, DriverId::AMD_OPEN_SOURCE].contains(&it.driver) && !it.fast_mixed_sign_dots
        },
    },
    Quirk {
        feature: Feature::Matrices,
        reason: "lavapipe crashes compiling them at this subgroup size",
        applies: |it| it.driver == DriverId::MESA_LLVMPIPE && !it.matrices_fill_subgroups,
    },
];

/// How the names of NVIDIA's workstation and server cards begin. They sum in f32 at the full rate.
const FULL_RATE_NVIDIA: [&str; 9] = ["Quadro", "Tesla", "TITAN RTX", "RTX", "A", "B", "GH", "H", "L"];

impl Traits {
    pub fn quirks(&self) -> impl Iterator<Item = &'static Quirk> {
        QUIRKS.iter().filter(|quirk| (quirk.applies)(self))
    }

    /// GeForce cards sum in f32 at half their rate.
    pub fn has_fast_half_sums(&self) -> bool {
        let model = self.name.trim_start_matches("NVIDIA ");
        self.class == Class::Nvidia && !FULL_RATE_NVIDIA.iter().any(|start| model.starts_with(start))
    }

    /// RADV's null device compiles pipelines for a card that is not there, and runs nothing.
    pub fn only_compiles(&self) -> bool {
        self.driver == DriverId::MESA_RADV && self.name.starts_with("Null hardware")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(name: &str, class: Class, driver: DriverId) -> Traits {
        Traits {
            name: name.into(),
            class,
            driver,
            preserves_subnormals: true,
            subgroups_vary: false,
            matrices_fill_subgroups: false,
            fast_mixed_sign_dots: true,
            warps_per_multiprocessor: None,
        }
    }

    fn nvidia(name: &str, warps: u32) -> Traits {
        Traits { warps_per_multiprocessor: Some(warps), ..card(name, Class::Nvidia, DriverId::NVIDIA_PROPRIETARY) }
    }

    #[test]
    fn each_known_device_loses_only_what_it_gets_wrong() {
        let mac = |name, class| Traits { subgroups_vary: true, ..card(name, class, DriverId::MOLTENVK) };
        let radeon = |driver| Traits { fast_mixed_sign_dots: false, ..card("Radeon RX 6800", Class::Amd, driver) };
        let phone = card("Adreno 740", Class::Other, DriverId::QUALCOMM_PROPRIETARY);
        for (traits, lost) in [
            (nvidia("NVIDIA GeForce RTX 2080", 32), Some(Feature::MatrixAttention)),
            (nvidia("NVIDIA GeForce RTX 3060", 48), None),
            (mac("Intel(R) UHD Graphics 630", Class::Intel), Some(Feature::Subgroups)),
            (mac("Apple M2", Class::Other), None),
            (radeon(DriverId::AMD_PROPRIETARY), Some(Feature::Matrices)),
            (Traits { preserves_subnormals: false, ..radeon(DriverId::MESA_RADV) }, None),
            (Traits { preserves_subnormals: false, ..phone }, Some(Feature::NativeScales)),
        ] {
            assert_eq!(Vec::from_iter(traits.quirks().map(|it| it.feature)), Vec::from_iter(lost), "{traits:?}");
        }
    }

    #[test]
    fn only_geforce_cards_sum_in_halves_by_default() {
        for name in ["NVIDIA GeForce RTX 4090", "GeForce RTX 2060", "NVIDIA GeForce RTX 5050 Laptop GPU"] {
            assert!(nvidia(name, 48).has_fast_half_sums(), "{name}");
        }
        for name in ["NVIDIA H100 80GB HBM3", "NVIDIA RTX A6000", "NVIDIA L40S", "Tesla T4", "NVIDIA A100-SXM4-40GB"] {
            assert!(!nvidia(name, 48).has_fast_half_sums(), "{name}");
        }
        assert!(!card("Radeon RX 7900 XTX", Class::Amd, DriverId::MESA_RADV).has_fast_half_sums());
    }
}
