"""Running untrusted code in a bubblewrap jail.

`jail.py` is `gh.Sandbox`, with a fresh jail for each script. `workspace.py` is `gh.Workspace`,
whose jail lasts for many shell commands. Both start theirs through `bubblewrap.py`.
"""
