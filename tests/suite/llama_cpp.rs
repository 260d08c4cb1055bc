//! llama.cpp's command lines.

use serde_json::{Value as Json, json};

use crate::{
    command_line::{Desk, finish},
    support::{assert_mentions, families::Family, hub::MockHub, tiny::Tiny},
};

/// The flags in the first column of the table under a heading of the manual.
fn documented(heading: &str) -> Vec<&'static str> {
    let mut sections = include_str!("../../docs/llama-cpp.md").split("\n## ");
    let rows = sections.find(|section| section.starts_with(heading)).unwrap().lines();
    let cells = rows.filter(|row| row.starts_with("| `")).map(|row| row.split(" | ").next().unwrap());
    let forms = Vec::from_iter(cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)));
    assert!(forms.len() > 10, "{heading}");
    forms
}

#[test]
fn every_row_of_the_manual_does_what_it_says() {
    let desk = Desk::new();
    desk.write("file.txt", "Be brief.");
    let hub = MockHub::new([("model-Q4_K_M.gguf", Tiny::usual().gguf().bytes())]);
    let help = desk.run("run --help", 0).out;
    let help = Vec::from_iter(help.split(|letter: char| letter.is_whitespace() || ",[]".contains(letter)));
    for (heading, code, said) in [
        ("Flags that work", 0, ""),
        ("Flags that are not needed", 0, "is not needed"),
        ("Flags that are refused", 2, ""),
    ] {
        for form in documented(heading) {
            let flag = form.split(' ').next().unwrap();
            assert!(help.contains(&flag), "{flag} is not in the help");
            let model = if flag.starts_with("-hf") { "" } else { "-m tiny.gguf " };
            let mut command = desk.command(&format!("{model}-p hi -n 2 {form}"));
            // The CPU starts sooner. Another test checks what the flags for GPUs come to.
            hub.direct(&mut command).env("VKINFER_VISIBLE_DEVICES", "");
            let printed = finish(&mut command, code);
            assert_eq!(printed.err.contains("is not needed"), !said.is_empty(), "{form}: {}", printed.err);
            if code == 2 || !said.is_empty() {
                assert_mentions(printed.err, &[flag]);
            }
        }
    }
}

#[test]
fn placement_flags_come_to_the_plans_of_our_own() {
    let desk = Desk::new();
    let mixture = Family::named("olmoe");
    let plan = |model: &str, flags: &str| {
        let plan = desk.json(&format!("plan -m {model} -c 32 {flags}"));
        let devices = plan["devices"].as_array().unwrap().iter();
        let devices = devices.map(|it| json!([it["layers"], it["weight_bytes"], it["cache_bytes"]]));
        json!([plan["batch"], plan["host_bytes"], plan["split_mode"], plan["mode"], Json::from_iter(devices)])
    };
    let default = plan("tiny.gguf", "--device 0");
    for flags in ["-ngl -1", "-ngl auto", "-ngl all", "-ngl 1 -ngl 99", "-dev 0,1 -ts 1,1 -sm none -mg 1"] {
        assert_eq!(plan("tiny.gguf", flags), default, "{flags}");
    }
    for (theirs, ours) in [
        ("-ngl 1", "--n-gpu-layers 1"),
        ("-b 2048 -ub 8", "-b 8"),
        ("-ctk q8_0 -ctv q8_0", "--cache-type q8_0"),
        ("-ctk q8_0 -ctv q4_0", "--cache-type q8_0"),
        ("-ctk=q4_0", "--cache-type q4_0"),
        ("-dev Vulkan0,Vulkan1 -ts 1,1 -sm row", "--device 0,1 --tensor-split 1,1 --split-mode tensor"),
        ("-dev none -b 8", "--backend cpu -b 8"),
    ] {
        let found = plan("tiny.gguf", theirs);
        assert!(found == plan("tiny.gguf", ours) && found != default, "{theirs}: {found}");
    }
    let mixture = mixture.folder.path().to_str().unwrap();
    let [all, first] = ["--cpu-moe", "--n-cpu-moe 1"].map(|flags| plan(mixture, flags));
    assert_ne!(all, first);
    for (flags, expected) in [
        ("-cmoe", &all),
        ("-ot exps=CPU", &all),
        ("-ot .ffn_.*_exps.=CPU", &all),
        ("-ncmoe 1", &first),
        (r"-ot blk\.0\.ffn_(gate|up|down)_exps=CPU", &first),
    ] {
        assert_eq!(plan(mixture, flags), *expected, "{flags}");
    }
    for pattern in [r"blk\.1\..*exps=CPU", "ffn_(up|down)_exps=CPU", "ffn=CPU", "exps=Vulkan1", "(=CPU"] {
        assert_mentions(desk.run(&format!("plan -m {mixture} -ot {pattern}"), 2).err, &["--n-cpu-moe"]);
    }
    assert_mentions(desk.run("plan -m tiny.gguf -dev 0,1 -sm none -mg 2", 1).err, &["--main-gpu is 2"]);
}

#[test]
fn flags_without_a_command_answer_or_chat() {
    let desk = Desk::new();
    let flags = "-m tiny.gguf -dev none --temp 0 -n 6";
    let answer = desk.run(&format!("run {flags} --system rules -p hi"), 0).out;
    assert_eq!(desk.run(&format!("-v {flags} -sys rules -p hi --seed -1 -t 1"), 0).out, answer);
    assert_eq!(finish(desk.command(&format!("{flags} -sys rules")).write_stdin("hi\n"), 0).out, answer);
    let both = finish(desk.command(&format!("{flags} -sys rules -cnv -p hi")).write_stdin("/clear\nhi\n"), 0);
    assert_eq!(both.out, answer.repeat(2));
    assert_mentions(desk.run("inspect -m tiny.gguf -ngl 1", 2).err, &["-ngl is no flag of `vkinfer inspect`"]);
}

#[test]
fn a_value_is_never_taken_for_a_flag() {
    let desk = Desk::new();
    let flags = "run -m tiny.gguf --backend cpu --temp 0 -n6 -c64";
    for text in ["-ngl", "--jinja", "--port", "-fa"] {
        desk.write("prompt.txt", text);
        let by_flag = desk.run(&format!("{flags} -sys {text} -p {text}"), 0);
        assert_eq!(by_flag.out, desk.run(&format!("{flags} -sysf prompt.txt -f prompt.txt"), 0).out);
        assert!(by_flag.err.starts_with("prompt: "), "{}", by_flag.err);
    }
    let tokens = |line: &str| desk.run(&format!("{flags} {line}"), 0).err.split(',').next().unwrap().to_owned();
    assert_eq!(tokens(r"-e -p x\ny\\n"), tokens("-p x\ny\\n"));
    assert_ne!(tokens(r"-p x\ny"), tokens("-p x\ny"));
}

#[test]
fn the_library_names_options_in_words_and_the_command_line_adds_its_flags() {
    let mut options = crate::support::on_cpu();
    options.vram_budget = vec![1, 2];
    let error = vkinfer::Model::load(vkinfer::Source::memory(Tiny::usual().gguf().bytes()), &options).unwrap_err();
    assert!(error.to_string().contains("the VRAM budget") && !error.to_string().contains("--"), "{error}");
    let printed = Desk::new().run("plan -m tiny.gguf --vram-budget 1G,2G", 1);
    assert_mentions(printed.err, &["the VRAM budget", "(see --vram-budget)"]);
}
