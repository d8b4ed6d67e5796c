fn main() -> std::process::ExitCode {
    queuepace::main()
}
