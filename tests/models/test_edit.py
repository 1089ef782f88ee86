import numpy as np

from mapdiff.models.edit import Edit, merged_edit, merged_rows


def test_a_batchs_part_of_an_edit_that_skips_a_prompt_is_merged():
    edit = Edit(np.array([[1.0], [0.0], [3.0], [4.0]]), onward=True).of_rows(np.arange(3))
    prompts, numbers, _ = merged_rows(edit.acts[:, None])
    merged = merged_edit([edit], prompts, numbers, width=1)
    assert merged.vectors.ravel().tolist() == [0, 1, 0, 0, 3]
    assert merged.onward.tolist() == [False, True, False, False, True]
