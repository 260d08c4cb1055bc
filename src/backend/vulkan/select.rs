//! Which devices to use: a pure function of the list and of the user's setting.

use std::{env, fmt};

use ash::vk::DriverId;
use serde::Serialize;

use crate::{Error, Result};

const VARIABLES: [&str; 2] = ["VKINFER_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"];

/// The kinds of device, in order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceType {
    /// A card with memory of its own.
    Discrete,
    /// A GPU that shares the processor's memory.
    Integrated,
    /// A GPU that a virtual machine passes on, or one of no stated kind.
    Virtual,
    /// A driver that runs on the processor.
    Software,
}

impl fmt::Display for DeviceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One Vulkan device, and whether it would be used.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its place in the loader's list.
    pub index: usize,
    /// As the driver gives it.
    pub name: String,
    /// The kind of device.
    #[serde(rename = "type")]
    pub device_type: DeviceType,
    /// Whether the selection includes it.
    pub selected: bool,
    /// Why it does, or does not.
    pub reason: String,
    /// Stays the same when the order of the list changes.
    pub uuid: String,
    /// The driver's name and version.
    pub driver: String,
    /// The size of its own memory.
    pub memory_bytes: usize,
    /// How much of that is free, or all of it if the driver does not say.
    pub free_bytes: usize,
    /// What host memory must be aligned to for an import. `None` without `VK_EXT_external_memory_host`.
    pub import_alignment: Option<usize>,
    #[serde(skip)]
    pub(super) driver_id: DriverId,
    /// Something that vkinfer cannot run without.
    #[serde(skip)]
    pub(super) lacks: Option<&'static str>,
}

/// A user's list of devices, and what they know the setting as.
pub(super) struct Setting {
    name: &'static str,
    list: String,
}

impl Setting {
    /// The option if given, or else the first environment variable that is set.
    pub fn resolve(option: Option<&str>) -> Option<Self> {
        let variable = |name| Some(Self { name, list: env::var_os(name)?.to_string_lossy().into_owned() });
        let option = option.map(|list| Self { name: "the device list", list: list.to_owned() });
        option.or_else(|| VARIABLES.into_iter().find_map(variable))
    }

    pub fn name(&self) -> &'static str {
        self.name
    }
}

/// Marks each device as selected or not, and returns the selected indices in the order of use.
pub(super) fn select(devices: &mut [DeviceInfo], setting: Option<&Setting>) -> Result<Vec<usize>> {
    let chosen = match setting {
        Some(setting) => by_setting(devices, setting)?,
        None => by_default(devices),
    };
    for index in 0..devices.len() {
        let (device, selected) = (&devices[index], chosen.contains(&index));
        let reason = match (device.lacks, setting, better_driver(devices, device)) {
            (Some(feature), ..) => format!("lacks {feature}"),
            (_, Some(setting), _) if selected => format!("named by {}", setting.name),
            (_, Some(setting), _) => format!("not named by {}", setting.name),
            (_, _, Some(better)) => format!("the same card as device {better}"),
            _ if !selected => format!("device {} is preferred", chosen[0]),
            _ if device.device_type == DeviceType::Discrete => "a discrete card".to_owned(),
            _ if device.device_type == DeviceType::Software => "there is no GPU".to_owned(),
            _ => "there is no discrete card".to_owned(),
        };
        (devices[index].selected, devices[index].reason) = (selected, reason);
    }
    Ok(chosen)
}

fn by_default(devices: &[DeviceInfo]) -> Vec<usize> {
    let usable = || devices.iter().filter(|device| device.lacks.is_none() && better_driver(devices, device).is_none());
    let best = usable().map(|device| device.device_type).min();
    let count = if best == Some(DeviceType::Discrete) { usize::MAX } else { 1 };
    usable().filter(|device| Some(device.device_type) == best).map(|device| device.index).take(count).collect()
}

fn by_setting(devices: &[DeviceInfo], setting: &Setting) -> Result<Vec<usize>> {
    let fail = |problem| {
        let line = |it: &DeviceInfo| format!("  {}: {} ({}, {})", it.index, it.name, it.device_type, it.uuid);
        let choices = devices.iter().map(line).collect::<Vec<_>>().join("\n");
        Err(Error::DeviceSelection { setting: setting.name.to_owned(), problem, choices })
    };
    let mut chosen: Vec<usize> = Vec::new();
    for entry in setting.list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        let matches = matching(devices, entry);
        if matches.is_empty() {
            return fail(format!("no device matches {entry:?}"));
        }
        for device in matches {
            if let Some(feature) = device.lacks {
                return fail(format!("{entry:?} names device {}, which lacks {feature}", device.index));
            }
            if let Some(earlier) = chosen.iter().find(|&&it| it == device.index || same_card(&devices[it], device)) {
                return fail(format!("{entry:?} repeats device {earlier}"));
            }
            chosen.push(device.index);
        }
    }
    Ok(chosen)
}

fn matching<'a>(devices: &'a [DeviceInfo], entry: &str) -> Vec<&'a DeviceInfo> {
    if entry.bytes().all(|byte| byte.is_ascii_digit()) {
        return Vec::from_iter(entry.parse().ok().and_then(|index: usize| devices.get(index)));
    }
    let entry = entry.to_lowercase();
    if let Some(number) = entry.strip_prefix("vulkan").and_then(|number| number.parse().ok()) {
        return Vec::from_iter(as_llama_cpp_counts(devices).nth(number));
    }
    // nvidia-smi prints UUIDs with this prefix.
    let uuid = entry.trim_start_matches("gpu-").replace('-', "");
    let named = |it: &&DeviceInfo| it.uuid.replace('-', "") == uuid || it.name.to_lowercase().contains(&entry);
    let matches: Vec<_> = devices.iter().filter(named).collect();
    let shadowed = |it: &DeviceInfo| matches.iter().any(|other| Some(other.index) == better_driver(devices, it));
    matches.iter().copied().filter(|it| !shadowed(it)).collect()
}

/// Its `Vulkan0`, `Vulkan1` and so on: each GPU once, and software devices only where there is none.
fn as_llama_cpp_counts(devices: &[DeviceInfo]) -> impl Iterator<Item = &DeviceInfo> {
    let is_gpu = |device: &DeviceInfo| device.device_type != DeviceType::Software;
    let has_gpu = devices.iter().any(is_gpu);
    devices.iter().filter(move |device| is_gpu(device) == has_gpu && better_driver(devices, device).is_none())
}

/// Under one driver, equal UUIDs are different cards.
fn same_card(a: &DeviceInfo, b: &DeviceInfo) -> bool {
    a.uuid == b.uuid && a.driver_id != b.driver_id
}

/// The index under which this card has a driver that is preferred.
fn better_driver(devices: &[DeviceInfo], device: &DeviceInfo) -> Option<usize> {
    let rank = |it: &DeviceInfo| {
        let tier = match it.driver_id {
            DriverId::MESA_RADV | DriverId::NVIDIA_PROPRIETARY | DriverId::INTEL_OPEN_SOURCE_MESA => 0,
            DriverId::MESA_DOZEN => 2,
            _ => 1,
        };
        (tier, it.driver_id)
    };
    let rivals = devices.iter().filter(|other| other.lacks.is_none() && same_card(other, device));
    rivals.min_by_key(|other| rank(other)).filter(|other| rank(other) < rank(device)).map(|other| other.index)
}

#[cfg(test)]
mod tests {
    use DeviceType::*;

    use super::*;

    fn machine(devices: &[(&str, DeviceType, &str, DriverId)]) -> Vec<DeviceInfo> {
        let device = |(index, &(name, device_type, uuid, driver_id)): (usize, &(&str, _, &str, _))| DeviceInfo {
            index,
            name: name.into(),
            device_type,
            selected: false,
            reason: String::new(),
            uuid: uuid.into(),
            driver: String::new(),
            memory_bytes: if device_type == Integrated { 64 << 30 } else { 8 << 30 },
            free_bytes: 0,
            import_alignment: None,
            driver_id,
            lacks: None,
        };
        devices.iter().enumerate().map(device).collect()
    }

    fn desktop() -> Vec<DeviceInfo> {
        machine(&[
            ("Intel UHD 770", Integrated, "aa-01", DriverId::INTEL_OPEN_SOURCE_MESA),
            ("AMD Radeon RX 6800", Discrete, "aa-02", DriverId::AMD_OPEN_SOURCE),
            ("AMD Radeon RX 6800 (RADV)", Discrete, "aa-02", DriverId::MESA_RADV),
            ("NVIDIA GeForce RTX 3060", Discrete, "aa-03", DriverId::NVIDIA_PROPRIETARY),
            ("llvmpipe", Software, "aa-04", DriverId::MESA_LLVMPIPE),
        ])
    }

    fn choose(list: &str) -> Result<Vec<usize>> {
        select(&mut desktop(), Some(&Setting { name: "THE_SETTING", list: list.into() }))
    }

    #[test]
    fn llama_cpps_names_count_each_gpu_once() {
        assert_eq!(choose("Vulkan2,vulkan1,Vulkan0").unwrap(), [3, 2, 0]);
        assert!(choose("Vulkan3").is_err());
    }

    #[test]
    fn the_default_is_every_discrete_card_once() {
        let mut devices = desktop();
        assert_eq!(select(&mut devices, None).unwrap(), [2, 3]);
        assert_eq!(devices[1].reason, "the same card as device 2");
        assert!(!devices[0].selected && devices[3].selected);
    }

    #[test]
    fn without_a_card_the_default_is_integrated_and_then_software() {
        let mut devices = desktop();
        for (unusable, expected) in [(1..4, vec![0]), (0..4, vec![4]), (0..5, vec![])] {
            devices[unusable].iter_mut().for_each(|device| device.lacks = Some("Vulkan 1.2"));
            assert_eq!(select(&mut devices, None).unwrap(), expected);
        }
    }

    #[test]
    fn cards_that_share_a_uuid_under_one_driver_are_all_kept() {
        let twin = ("Radeon", Discrete, "aa", DriverId::MESA_RADV);
        assert_eq!(select(&mut machine(&[twin, twin]), None).unwrap(), [0, 1]);
    }

    #[test]
    fn a_list_keeps_its_order_and_takes_indices_uuids_and_names() {
        assert_eq!(choose(" 3 , 0").unwrap(), [3, 0]);
        assert_eq!(choose("GPU-AA-03,radeon, llvm").unwrap(), [3, 2, 4]);
        assert_eq!(choose("aa02").unwrap(), [2]);
        assert_eq!(choose("1").unwrap(), [1]);
        assert_eq!(choose(" ").unwrap(), [0usize; 0]);
    }

    #[test]
    fn a_wrong_entry_names_the_setting_and_the_choices() {
        for (list, problem) in [
            ("3060", "no device matches \"3060\""),
            ("arc", "no device matches"),
            ("99999999999999999999999", "no device matches"),
            ("3,rtx", "\"rtx\" repeats device 3"),
            ("1,2", "\"2\" repeats device 1"),
        ] {
            let message = choose(list).unwrap_err().to_string();
            assert!(message.starts_with("THE_SETTING") && message.contains(problem), "{message}");
            assert!(message.contains("3: NVIDIA GeForce RTX 3060"), "{message}");
        }
    }
}
