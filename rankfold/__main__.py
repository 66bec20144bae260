from rankfold.cli import app

app(prog_name="rankfold")
