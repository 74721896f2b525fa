from benchmarks.publish.pages import contents

for path, text in contents().items():
    path.write_text(text, "utf-8")
