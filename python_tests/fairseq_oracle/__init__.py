"""Seeded fairseq checkpoints, and what real fairseq makes of them."""

import pytest

pytest.register_assert_rewrite("fairseq_oracle.compare")
