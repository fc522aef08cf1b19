//! Links the library of the `torchrig` command that is on the PATH.

use std::process::Command;

fn main() {
    let answer = Command::new("torchrig")
        .arg("prefix")
        .output()
        .expect("install torchrig, and put its command on the PATH");
    assert!(answer.status.success(), "{}", String::from_utf8_lossy(&answer.stderr));
    let prefix = String::from_utf8(answer.stdout).expect("a path in UTF-8");
    let folder = format!("{}/lib", prefix.trim_end());
    println!("cargo:rustc-link-search=native={folder}");
    println!("cargo:rustc-link-lib=torchrig");
    println!("cargo:rustc-link-arg=-Wl,-rpath,{folder}");
    println!("cargo:rerun-if-env-changed=PATH");
}
