"""Where the ranks run: in threads of this process, or each in a process under torchrun."""
