"""What describes a call: its options, its operands' forms, and the steps that it comes to."""
