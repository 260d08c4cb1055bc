//! The Vulkan loader and instance, and the validation layer's messages.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CStr, c_void},
    path::PathBuf,
    sync::Arc,
};

use ash::{ext::debug_utils, khr::portability_enumeration, vk};
use parking_lot::Mutex;

use crate::{Error, Result};

const VALIDATION_LAYER: &CStr = c"VK_LAYER_KHRONOS_validation";

/// Turns on the Khronos validation layer, with synchronisation validation, and collects its warnings
/// and errors. Clones share the collection, which outlives the devices.
#[derive(Clone, Debug, Default)]
pub struct Validation(Arc<Mutex<Vec<String>>>);

impl Validation {
    /// Removes and returns the messages so far.
    pub fn take_messages(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }
}

pub(super) struct Instance {
    pub raw: ash::Instance,
    pub entry: ash::Entry,
    messenger: Option<(vk::DebugUtilsMessengerEXT, Validation)>,
}

impl Instance {
    pub fn new(validation: Option<&Validation>) -> Result<Arc<Self>> {
        let no_gpu = |reason| Error::NoGpu { reason };
        let entry = load()
            .map_err(|error| no_gpu(format!("cannot open the Vulkan loader ({error}); install your GPU's driver")))?;
        // SAFETY: a query with no arguments.
        let offered = unsafe { entry.enumerate_instance_extension_properties(None) }.unwrap_or_default();
        // Without this the loader hides MoltenVK.
        let portable = offered.iter().any(|it| it.extension_name_as_c_str() == Ok(portability_enumeration::NAME));

        let application = vk::ApplicationInfo::default().engine_name(c"vkinfer").api_version(vk::API_VERSION_1_2);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        let mut extensions = Vec::new();
        if portable {
            info = info.flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
            extensions.push(portability_enumeration::NAME.as_ptr());
        }
        let layers = [VALIDATION_LAYER.as_ptr()];
        let settings = [c"validate_sync", c"syncval_shader_accesses_heuristic"].map(enabled_setting);
        let mut settings = vk::LayerSettingsCreateInfoEXT::default().settings(&settings);
        if validation.is_some() {
            extensions.extend([debug_utils::NAME.as_ptr(), ash::ext::layer_settings::NAME.as_ptr()]);
            info = info.enabled_layer_names(&layers).push_next(&mut settings);
        }
        // SAFETY: everything that `info` points to outlives the call.
        let raw = unsafe { entry.create_instance(&info.enabled_extension_names(&extensions), None) };
        let raw = raw.map_err(|code| match code {
            vk::Result::ERROR_LAYER_NOT_PRESENT | vk::Result::ERROR_EXTENSION_NOT_PRESENT if validation.is_some() => {
                Error::invalid_input("validation needs a current Khronos validation layer; install it")
            }
            code => no_gpu(format!("no Vulkan driver started ({code:?}); install your GPU's driver")),
        })?;
        let mut instance = Self { raw, entry, messenger: None };
        if let Some(validation) = validation {
            instance.listen(validation).map_err(|code| no_gpu(format!("cannot listen to validation ({code:?})")))?;
        }
        Ok(Arc::new(instance))
    }

    fn listen(&mut self, validation: &Validation) -> ash::prelude::VkResult<()> {
        use vk::{DebugUtilsMessageSeverityFlagsEXT as Severity, DebugUtilsMessageTypeFlagsEXT as Kind};
        let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(Severity::WARNING | Severity::ERROR)
            .message_type(Kind::VALIDATION | Kind::PERFORMANCE)
            .pfn_user_callback(Some(collect))
            .user_data(Arc::as_ptr(&validation.0).cast_mut().cast());
        let utils = debug_utils::Instance::new(&self.entry, &self.raw);
        // SAFETY: the extension is enabled, and the collection is kept for as long as the messenger.
        self.messenger = Some((unsafe { utils.create_debug_utils_messenger(&info, None) }?, validation.clone()));
        Ok(())
    }
}

/// Opens the system's Vulkan loader.
fn load() -> Result<ash::Entry, ash::LoadingError> {
    let sdk = env::var_os("VULKAN_SDK").map(PathBuf::from);
    let elsewhere = if cfg!(target_os = "macos") { loaders_on_macos(sdk) } else { Vec::new() };
    // SAFETY: the system's Vulkan loader is trusted to initialise soundly, and the entry outlives every
    // call through it.
    unsafe {
        ash::Entry::load().or_else(|error| elsewhere.iter().find_map(|it| ash::Entry::load_from(it).ok()).ok_or(error))
    }
}

/// Where the SDK and Homebrew put the loader. macOS searches none of these.
fn loaders_on_macos(sdk: Option<PathBuf>) -> Vec<PathBuf> {
    let prefixes =
        sdk.into_iter().filter(|sdk| sdk.is_absolute()).chain(["/usr/local", "/opt/homebrew"].map(PathBuf::from));
    prefixes.map(|prefix| prefix.join("lib/libvulkan.1.dylib")).collect()
}

fn enabled_setting(name: &CStr) -> vk::LayerSettingEXT<'_> {
    static TRUE: vk::Bool32 = vk::TRUE;
    vk::LayerSettingEXT { value_count: 1, p_values: (&raw const TRUE).cast(), ..Default::default() }
        .layer_name(VALIDATION_LAYER)
        .setting_name(name)
        .ty(vk::LayerSettingTypeEXT::BOOL32)
}

unsafe extern "system" fn collect(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    messages: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes valid data, and `listen` passed a collection that is still alive.
    let (data, messages) = unsafe { (&*data, &*messages.cast::<Mutex<Vec<String>>>()) };
    // SAFETY: the layer's strings are terminated, and live for this call.
    let texts = unsafe { [data.message_id_name_as_c_str(), data.message_as_c_str()] };
    messages.lock().push(texts.map(|text| text.unwrap_or_default().to_string_lossy()).join(": "));
    vk::FALSE
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: every device holds this instance, so none is left.
        unsafe {
            if let Some((messenger, _)) = self.messenger {
                debug_utils::Instance::new(&self.entry, &self.raw).destroy_debug_utils_messenger(messenger, None);
            }
            self.raw.destroy_instance(None);
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn the_sdk_comes_before_homebrew_and_the_working_folder_is_never_searched() {
        let usual = ["/usr/local/lib/libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib"].map(PathBuf::from);
        let with_sdk = loaders_on_macos(Some("/sdk/macOS".into()));
        assert_eq!(with_sdk[0], PathBuf::from("/sdk/macOS/lib/libvulkan.1.dylib"));
        assert_eq!(with_sdk[1..], usual);
        assert_eq!(loaders_on_macos(Some("".into())), usual);
    }
}
