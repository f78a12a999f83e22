"""ROW, ROCF and Exp3, from the Power-of-2-Arms paper."""
